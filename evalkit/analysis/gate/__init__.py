"""Did a candidate run change a baseline run's labels, validity or speed?"""

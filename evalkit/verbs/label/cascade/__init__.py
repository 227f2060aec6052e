"""`label --cascade`: a cheap first stage labels the rows that it is sure of."""

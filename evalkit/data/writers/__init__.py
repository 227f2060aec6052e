"""Write a queue's rows unchanged, with further columns."""

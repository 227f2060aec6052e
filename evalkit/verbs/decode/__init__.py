"""`decode`: what a race of token speed adds to an ordinary race."""

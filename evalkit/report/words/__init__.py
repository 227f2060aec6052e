"""The sentences of a result. Analysis computes the numbers, and only this package words them."""

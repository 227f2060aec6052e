"""`reproduce` and `run --use`: rerun a study, a race or a tune, and compare the results."""

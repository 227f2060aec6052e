"""Judge a tune's trials. The search and the final verdict use the same rules."""

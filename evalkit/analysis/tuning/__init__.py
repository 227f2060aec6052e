"""What a tune's passes show. The search uses the same rules that the verdict does."""

"""Race LLM backends on a frozen panel of labelled items."""

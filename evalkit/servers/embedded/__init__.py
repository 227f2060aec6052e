"""The built-in llama.cpp server and its model."""

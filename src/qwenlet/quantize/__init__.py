"""Full-precision weights to GGUF blocks."""

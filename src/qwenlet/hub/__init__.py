"""Models' names, and their downloads."""

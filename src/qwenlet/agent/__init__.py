"""Lets a model run tools by itself: Python functions, and those of MCP servers."""

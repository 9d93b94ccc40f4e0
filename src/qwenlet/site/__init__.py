"""Writes static files that run a model in a browser."""

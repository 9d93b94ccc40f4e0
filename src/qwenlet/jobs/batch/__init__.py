"""Batch jobs: one prompt over many rows or files."""

"""Moved to `documents.pdf`."""

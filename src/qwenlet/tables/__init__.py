"""Reads and writes tables, and turns their rows into messages."""

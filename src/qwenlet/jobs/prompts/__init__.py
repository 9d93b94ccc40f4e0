"""Turns a table's rows into messages, with their right answers."""

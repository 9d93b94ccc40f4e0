"""Answers tasks with a local model or an endpoint, and keeps the answers in a journal."""

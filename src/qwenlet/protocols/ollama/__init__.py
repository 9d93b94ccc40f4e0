"""Ollama's generating routes. Those that list, pull and delete models are in `catalog`."""

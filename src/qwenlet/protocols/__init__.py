"""Translates the OpenAI, Anthropic and Ollama APIs to requests, and replies back. Nothing here opens a socket."""

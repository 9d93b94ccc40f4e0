"""The HTTP server: OpenAI's, Anthropic's and Ollama's APIs as thin adapters over the chat layer, and a web chat."""

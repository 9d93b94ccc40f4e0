"""Messages to prompts, and generated tokens to replies."""

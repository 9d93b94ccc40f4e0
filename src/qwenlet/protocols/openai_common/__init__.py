"""What OpenAI's chat completions, completions and Responses share."""

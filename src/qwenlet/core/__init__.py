"""What every layer shares: errors, the model's dimensions, spans and the backend protocol."""

"""How good models are on the user's own tasks, and what they cost."""

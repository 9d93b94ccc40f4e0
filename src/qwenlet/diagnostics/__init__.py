"""Measures a model's speed, and checks its logits against transformers."""

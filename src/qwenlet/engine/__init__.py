"""Scheduling, speculation and sampling. This layer sees token ids only."""

"""Describes a model, measures its speed, and checks that it runs rightly."""

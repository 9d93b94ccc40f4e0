"""Turns a model's Markdown into a tree of allowed elements, which the page builds without parsing any HTML."""

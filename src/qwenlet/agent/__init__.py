"""Agents: the loop in which a model runs Python functions and MCP tools, and coding agents run on a local model."""

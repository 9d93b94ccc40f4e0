"""Questions about documents in the web chat: a served folder, and attached files that are too long for the context."""

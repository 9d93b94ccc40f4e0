"""The architecture, written once against the backend protocol."""

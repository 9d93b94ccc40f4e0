"""Memory for sequences, and prefixes kept in memory and on disk."""

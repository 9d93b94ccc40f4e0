"""Search and questions over a folder or a file: an index of passages, found by words and by embeddings together."""

"""Values from documents, each with the evidence by which it can be checked."""

"""One prompt over many rows: reading tables, answering here or at an endpoint, resuming and writing results."""

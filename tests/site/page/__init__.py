"""A site's own page, in a browser."""

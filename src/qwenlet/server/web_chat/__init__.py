"""The server's side of the web chat. The page itself is in `server/web/`."""

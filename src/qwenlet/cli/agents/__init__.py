"""What `qwenlet launch` needs: a server, and each coding agent's way of being pointed at it."""

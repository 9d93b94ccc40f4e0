"""qwenlet.js, in a real browser."""

"""The web chat in Chromium, against a real server. QWENLET_SCREENSHOTS names a folder for pictures of it."""

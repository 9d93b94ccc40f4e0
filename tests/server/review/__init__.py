"""`qwenlet review`, with Chromium for its page. QWENLET_SCREENSHOTS names a folder for pictures of it."""

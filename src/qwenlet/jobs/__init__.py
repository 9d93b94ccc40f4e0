"""Jobs over rows and files, which keep their progress in a journal."""

"""Changes each format's text to what a reader sees: without what is invisible, and with marks for what is raised."""

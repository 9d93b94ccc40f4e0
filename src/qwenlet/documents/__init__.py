"""The one reader that turns a file into Markdown and pictures. It needs no model."""

"""Images and video to pixels. Decoders are imported when first needed."""

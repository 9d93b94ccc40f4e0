"""Images, video and documents to pictures and text. Decoders are imported when first needed."""

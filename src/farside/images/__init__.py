"""Container images, made and pushed without a daemon."""

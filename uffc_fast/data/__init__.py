"""Photos, masks and datasets."""

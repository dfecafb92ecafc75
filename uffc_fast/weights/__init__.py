"""Model files, and importers for those of other projects."""

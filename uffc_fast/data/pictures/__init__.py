"""Reading and writing picture files: their pixels, their metadata, and masks."""

"""Writing a model for other programs."""

PRODUCER = "uffc-fast"  # each export states it, which tells it from a model that must be kept

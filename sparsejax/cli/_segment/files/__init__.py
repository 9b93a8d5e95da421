"""Point clouds on disk: reading them, and writing their classes."""

"""Per-image scores, and their tables."""

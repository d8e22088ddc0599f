"""Reading and validating option files."""

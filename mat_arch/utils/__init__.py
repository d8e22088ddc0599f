"""Small helpers for devices, files, command lines and tables."""

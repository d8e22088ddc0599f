"""Summaries of per-image metric values."""

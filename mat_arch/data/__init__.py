"""Preparing, checking and reading pairs of images. Only `paired_dataset` imports torch and BasicSR."""

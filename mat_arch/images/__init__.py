"""Finding, reading, writing, resizing and degrading images. Nothing here needs torch or BasicSR."""

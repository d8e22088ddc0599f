"""Finding, reading, writing and resizing images. Nothing here needs torch or BasicSR."""

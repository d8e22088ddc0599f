"""The `upscale` command and `upscale_image`: images of any format, depth, transparency and size."""

from mat_arch.upscale.cli import main

__all__ = ["main"]

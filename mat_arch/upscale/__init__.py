"""The `upscale` command and `upscale_image`, for images of any format, bit depth, transparency and size."""

from mat_arch.upscale.cli import main as main

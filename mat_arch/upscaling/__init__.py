"""Upscaling real images: any format, depth, transparency and size."""

from mat_arch.upscaling.function import upscale_image

__all__ = ["upscale_image"]

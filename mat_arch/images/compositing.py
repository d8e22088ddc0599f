"""Building the frames of a GIF or an animated PNG from the patches that it stores, as browsers do.

Pillow decodes the patches. Its own compositing is not used, because it draws in the first frame's mode: areas that are
cleared come out opaque, and palette indices are blended as if they were colours.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from PIL import Image
from PIL.PngImagePlugin import Blend, Disposal

_GIF_DISPOSALS = {2: Disposal.OP_BACKGROUND, 3: Disposal.OP_PREVIOUS}
ToRGBA = Callable[[Image.Image], Image.Image]


class _Patch(NamedTuple):
    """A frame as it is stored. Only the part of `image` inside `box` belongs to it."""

    image: Image.Image
    box: tuple[int, int, int, int]
    blend: int
    disposal: int
    duration: float


def composite_frames(animation: Image.Image, to_rgba: ToRGBA) -> Iterator[tuple[Image.Image, float]]:
    """Yield each complete RGBA frame and its duration. `to_rgba` converts an image from the file's own mode."""
    image = _reopen(animation)
    canvas = Image.new("RGBA", image.size)
    for patch in (_gif_patches if image.format == "GIF" else _png_patches)(image, to_rgba):
        frame, drawn = canvas.copy(), patch.image.crop(patch.box)
        if patch.blend == Blend.OP_OVER:
            drawn = Image.alpha_composite(canvas.crop(patch.box), drawn)
        frame.paste(drawn, patch.box)
        yield frame, patch.duration
        if patch.disposal != Disposal.OP_PREVIOUS:
            canvas = frame.copy()
        if patch.disposal == Disposal.OP_BACKGROUND:
            canvas.paste(0, patch.box)


def _reopen(image: Any) -> Image.Image:
    """Return a second image of the same file, whose decoder may be changed without harm to the caller's."""
    image.seek(min(image.tell() + 1, image.n_frames - 1))  # Pillow before 13.1 cannot rewind from a loaded PNG frame.
    image.seek(0)  # Rewinding sets `fp` again, after loading has cleared it.
    image.fp.seek(0)
    return Image.open(io.BytesIO(image.fp.read()), formats=[image.format])


def _gif_patches(image: Any, to_rgba: ToRGBA) -> Iterator[_Patch]:
    for index in range(image.n_frames):
        image.seek(index)
        disposal = _GIF_DISPOSALS.get(image.disposal_method, Disposal.OP_NONE)
        yield _Patch(to_rgba(image), image.dispose_extent, Blend.OP_OVER, disposal, image.info.get("duration", 0))
        # Have Pillow draw the next patch on a clear canvas, and forget this one's disposal.
        image.im, image._mode = Image.new("RGBA", image.size).im, "RGBA"
        image.dispose, image.disposal_method = None, 0


def _png_patches(image: Any, to_rgba: ToRGBA) -> Iterator[_Patch]:
    for index in range(image.default_image, image.n_frames):  # A default image is for viewers that cannot animate.
        image.seek(index)
        image.blend_op = Blend.OP_SOURCE  # Have Pillow store the patch without blending it.
        yield _Patch(to_rgba(image), *(image.info[key] for key in ("bbox", "blend", "disposal", "duration")))

"""The Multi-Range Attention Transformer for image super-resolution."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mat_arch.runner.registration import register_with_basicsr

if TYPE_CHECKING:
    from mat_arch.archs.mat_arch import MAT
    from mat_arch.upscale.function import upscale_image
    from mat_arch.weights.fitting import load

__version__ = "0.4.0"
__all__ = ["MAT", "load", "upscale_image"]

# Imported on first use, so that a command which needs no torch does not wait for it.
_HOMES = {"MAT": "archs.mat_arch", "load": "weights.fitting", "upscale_image": "upscale.function"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


register_with_basicsr()
with suppress(ImportError):  # A bare checkout may lack wrapt.
    import wrapt

    # This runs now if spandrel is imported already, or else as soon as it is.
    wrapt.register_post_import_hook(lambda _: import_module("mat_arch.spandrel_arch"), "spandrel")

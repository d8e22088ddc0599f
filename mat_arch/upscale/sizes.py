"""The size that the user asks for, and the weights that reach it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path

from mat_arch.errors import InputError
from mat_arch.weights import DEFAULT_SCALE, DEFAULTS

MAX_SCALE = 1000
MAX_SIDE = 1_000_000  # The most that libpng reads.


@dataclass(frozen=True)
class OutputSize:
    """A `scale`, or else a `width`, a `height` or both, in pixels. With none of them, the scale is the default one."""

    scale: float | None = None
    width: int | None = None
    height: int | None = None

    def __post_init__(self) -> None:
        for name, kind, limit, fix in (
            ("scale", Real, MAX_SCALE, f"a number above 0 and up to {MAX_SCALE:,}, such as 1.5 or 8"),
            ("width", Integral, MAX_SIDE, f"a whole number of pixels from 1 to {MAX_SIDE:,}"),
            ("height", Integral, MAX_SIDE, f"a whole number of pixels from 1 to {MAX_SIDE:,}"),
        ):
            value = getattr(self, name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 < value <= limit):
                raise InputError(f"{name} is {value!r}. Give {fix}.")
        if self.scale and (self.width or self.height):
            raise InputError("scale cannot be combined with width or height. Leave one of them out.")

    def __str__(self) -> str:
        sides = {"width": self.width, "height": self.height}
        return f"×{self.factor:g}" if self.factor else " and ".join(f"{k} {v}" for k, v in sides.items() if v)

    @property
    def factor(self) -> float | None:
        """The scale, or None if that depends on the image."""
        return None if self.width or self.height else self.scale or DEFAULT_SCALE

    def of(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of the result for an input of this size."""
        factor = self._factor_for(width, height)
        across, down = (max(int(side * factor + 0.5), 1) for side in (width, height))
        return int(self.width or across), int(self.height or down)

    def distorts(self, width: int, height: int) -> bool:
        """Return whether the result has another aspect ratio than this input, by more than a pixel of rounding."""
        across, down = self.of(width, height)
        return abs(across * height - down * width) > max(width, height)

    def network_scale(self, width: int, height: int, scales: Collection[int]) -> int:
        """Return the smallest of `scales` that reaches the result's size for this input, or else the largest."""
        return _reaching(self._factor_for(width, height), scales)

    def default_weights(self) -> list[Path]:
        """Return the files of the package's weights that some image may need."""
        return [DEFAULTS[_reaching(self.factor, DEFAULTS)]] if self.factor else list(DEFAULTS.values())

    def for_weights(self, name: object, scale: int) -> "OutputSize":
        """Return the size for weights that the user chose, which upscale by `scale`. Another scale is refused."""
        if self.scale not in (None, scale):
            raise InputError(
                f"{name} upscales by {scale}, not {self.scale:g}. Leave out the scale, give a width or height in its "
                "place, or use other weights."
            )
        return replace(self, scale=scale) if self.factor else self

    def _factor_for(self, width: int, height: int) -> float:
        return self.factor or max((self.width or 0) / width, (self.height or 0) / height)


def _reaching(factor: float, scales: Collection[int]) -> int:
    return min((scale for scale in scales if scale >= factor), default=max(scales))

"""The weights that come with the package. docs/model-card.md describes them, and LICENSE here has their terms."""

from os import PathLike
from pathlib import Path

from mat_arch.errors import InputError

DEFAULT_SCALE = 4
IMAGE_LIST = Path(__file__).with_name("images.csv")  # The training images, with their credits.
DEFAULTS = {scale: Path(__file__).with_name(f"MAT_light_real_x{scale}.safetensors") for scale in (2, 3, 4)}
FOR_BENCHMARKS = {scale: Path(__file__).with_name(f"MAT_light_x{scale}.safetensors") for scale in DEFAULTS}
NAMES = {file.stem: file for file in (*FOR_BENCHMARKS.values(), *DEFAULTS.values())}
NAMES_HINT = f"The package's own weights are named {', '.join(NAMES)}."


def locate(weights: str | PathLike[str]) -> Path:
    """Return the file for a path or for one of `NAMES`. A user's own file of that name comes first."""
    path = Path(weights)
    return path if path.is_file() else NAMES.get(str(path), path)


def default_for_scale(scale: int | None) -> Path:
    """Return the file of the default weights for `scale`, or for `DEFAULT_SCALE` if it is None."""
    scale = DEFAULT_SCALE if scale is None else scale
    if scale not in DEFAULTS:
        raise InputError(f"--scale is {scale}, but the package's weights are for 2, 3 and 4. Or give --weights.")
    return DEFAULTS[scale]

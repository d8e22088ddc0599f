"""The weights that come with the package. docs/model-card.md describes them, and LICENSE here has their terms."""

from os import PathLike
from pathlib import Path

from mat_arch.errors import InputError

DEFAULT_SCALE = 4
IMAGE_LIST = Path(__file__).with_name("images.csv")  # The training images, with their credits.
FILES = {scale: Path(__file__).with_name(f"MAT_light_x{scale}.safetensors") for scale in (2, 3, 4)}
NAMES = {file.stem: file for file in FILES.values()}
NAMES_HINT = f"The package's own weights go by the names {', '.join(NAMES)}."


def locate(weights: str | PathLike[str]) -> Path:
    """The file for a path or for one of `NAMES`. A user's own file of that name comes first."""
    path = Path(weights)
    return path if path.is_file() else NAMES.get(str(path), path)


def for_scale(scale: int | None) -> Path:
    scale = DEFAULT_SCALE if scale is None else scale
    if scale not in FILES:
        raise InputError(f"--scale is {scale}, but the package's weights are for 2, 3 and 4. Or give --weights.")
    return FILES[scale]

"""The weights that come with the package. docs/model-card.md describes them, and LICENSE here has their terms."""

from os import PathLike
from pathlib import Path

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

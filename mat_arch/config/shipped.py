"""The option files that come with the package."""

from pathlib import Path

from mat_arch.errors import InputError
from mat_arch.utils.files import atomic_write

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the checkout's options/ inside the package: see setup.py.
OPTIONS = _PACKAGE / "options" if (_PACKAGE / "options").is_dir() else _PACKAGE.parent / "options"


def copy_options(out: Path) -> dict[Path, int]:
    """Copy the option files to `out`, and return {out: number of files}. Refuse to overwrite an edited file."""
    copies = {out / file.relative_to(OPTIONS): file.read_bytes() for file in sorted(OPTIONS.rglob("*.yml"))}
    for path, content in copies.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists and differs from ours. Move it away, or choose another OUT.")
    for path, content in copies.items():
        with atomic_write(path) as file:
            file.write(content)
    return {out: len(copies)}

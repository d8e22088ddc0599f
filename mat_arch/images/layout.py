"""The folder names that the option files read, and the `prepare` command that makes them."""

import shlex
from pathlib import Path

SCALES = (2, 3, 4)


def benchmark_folders(out: Path, scale: int) -> tuple[Path, Path]:
    """HR and LR."""
    return out / f"GTmod{scale}", out / f"LRbicx{scale}"


def training_lmdb(out: Path, scale: int) -> Path:
    """Scale 1 is the HR database, which serves all the others."""
    name = out.resolve().name if out.name in ("", "..") else out.name
    return out / f"{name}_train_{'HR' if scale == 1 else f'LR_bicubic_X{scale}'}_sub.lmdb"


def prepare_command(roots: list[Path], scale: int) -> str | None:
    """The command that writes this HR root and perhaps LR root, if there is one. The user fills in HR_DIR."""
    out = roots[0].parent
    if roots == [*benchmark_folders(out, scale)][: len(roots)]:
        kind, flags = "benchmark", "" if scale in SCALES else f" --scale {scale}"
    elif roots == [training_lmdb(out, each) for each in (1, scale) if each in (1, *SCALES)][: len(roots)]:
        kind, flags = "train", ""
    else:
        return None
    return f"python -m mat_arch.prepare {kind} HR_DIR {shlex.quote(str(out))}{flags}"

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


def prepare_command(gt: Path, lq: Path, scale: int) -> str | None:
    """The command that writes these two roots, if there is one. HR_DIR is left for the user to fill in."""
    out = gt.parent
    if (gt, lq) == benchmark_folders(out, scale):
        kind = "benchmark"
    elif scale in SCALES and (gt, lq) == (training_lmdb(out, 1), training_lmdb(out, scale)):
        kind = "train"
    else:
        return None
    flags = "" if scale in SCALES else f" --scale {scale}"
    return f"python -m mat_arch.prepare {kind} HR_DIR {shlex.quote(str(out))}{flags}"

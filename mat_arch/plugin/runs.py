"""A run's folder: who may write to it, and which state to resume from."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mat_arch.checkpoints import FORMAT_VERSION, read_file, read_weights
from mat_arch.errors import InputError
from mat_arch.plugin.option_files import Options


@contextmanager
def claimed(root: Path) -> Iterator[None]:
    """Keep a second process from archiving or overwriting a run that is going on. Dying releases the claim."""
    if sys.platform == "win32":  # There, the open log holds the folder in place.
        yield
        return
    import fcntl

    root.parent.mkdir(parents=True, exist_ok=True)
    with root.with_name(f".{root.name}.lock").open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock's, this lock is not inherited by workers.
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Other errors are from file systems without locks.
                raise InputError(
                    f"{root} is in use by a running process. Stop that, or add --force_yml name=ANOTHER_NAME."
                ) from None
        for leftover in root.glob("*/.*.partial"):
            leftover.unlink()
        yield


def weights_of(state: Path, iteration: int, network: str = "g") -> Path:
    return state.parent.parent / "models" / f"net_{network}_{iteration}.pth"


def read_state(path: Path) -> dict[str, Any]:
    """A training state, ours or BasicSR's, whose weights are sound too."""
    state = read_file(path)
    if not {"iter", "optimizers"} <= state.keys():
        raise InputError(f"{path}: is not a training state. Give a file from a run's training_states folder.")
    read_weights(weights_of(path, state["iter"]))
    return state


def state_to_resume(opt: Options, auto_resume: bool, notes: list[str]) -> Path | None:
    """The newest sound state of the run under `auto_resume`, or else `path.resume_state`. Adds lines to `notes`."""
    folder = Path(opt["path"]["training_states"])
    own = [path for path in folder.glob("*.state") if re.fullmatch("[0-9]+", path.stem)]
    own.sort(key=lambda path: int(path.stem), reverse=True)
    if auto_resume and own:
        return _newest_sound(own, notes)
    if "resume_state" not in opt["path"]:
        return None
    named = Path(opt["path"]["resume_state"]).absolute()
    read_state(named)
    if own and not named.samefile(own[0]):
        raise InputError(
            f"path.resume_state is {named}, and going on from there would overwrite the run that reached {own[0]}. "
            "Use --auto_resume to continue that run, or another `name` to branch off."
        )
    return named


def _newest_sound(states: list[Path], notes: list[str]) -> Path:
    faults = []
    for path in states:
        try:
            read_state(path)
        except InputError as error:
            faults.append(str(error))
        else:
            notes += [f"Passing over a checkpoint. {fault}" for fault in faults]
            return path
    raise InputError(f"no checkpoint of the run can be read. {faults[0]} Or start again, without --auto_resume.")


def check_state(path: Path, state: dict[str, Any], opt: Options) -> None:
    """Refuse a state from which these options cannot go on."""
    if state.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer mat_arch (format {state['format_version']}). Upgrade mat_arch.")
    if state["iter"] > opt["train"]["total_iter"]:
        raise InputError(f"{path} is past train.total_iter, which is {opt['train']['total_iter']}. Raise that.")
    before, now = state.get("optimizer_type", "Adam"), opt["train"]["optim_g"].get("type")  # BasicSR has only Adam.
    if before != now:
        raise InputError(
            f"{path} holds the state of {before}, but train.optim_g.type is {now}. "
            "To change the optimizer, start a run under another name from these weights."
        )

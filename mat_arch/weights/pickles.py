"""Reading a file that `torch.save` wrote, without running any code that it holds."""

import io
import pickle
import warnings
import zipfile
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import load

# All that a dictionary of tensors refers to. Torch resolves the types of storages itself.
_PARTS_OF_A_STATE_DICT = "collections.OrderedDict", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"


class _StateDictUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _PARTS_OF_A_STATE_DICT:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")  # As `weights_only` words it.
        return super().find_class(module, name).__call__  # The pickle can call this, but not set its attributes.


_RESTRICTED_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_StateDictUnpickler, load=lambda file, **_: _StateDictUnpickler(file).load()
)


def read_pickle(path: Path) -> Any:
    """Return the file's content, with its tensors on the CPU. Code in it raises `pickle.UnpicklingError`."""
    file = io.BytesIO(path.read_bytes())  # From memory, torch does not try it as a tar archive, its oldest format.
    with warnings.catch_warnings(action="ignore"):  # torch's warnings suggest unsafe ways to load the file.
        if not file.getvalue().startswith(b"PK"):
            # Many published weights have the format from before torch 1.6, which torch 2.16's `weights_only` refuses.
            return load(file, "cpu", _RESTRICTED_PICKLE, weights_only=False)
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums that torch.save wrote.
            for member in archive.infolist():
                if member.CRC:  # Zero if the writer turned checksums off.
                    archive.read(member)
        return load(file, "cpu", weights_only=True)


def reading_safely() -> AbstractContextManager[Any]:
    """Return a context in which another library's `torch.load` of a path is `read_pickle`."""
    return patch("torch.load", lambda path, *_, **__: read_pickle(Path(path)))

"""Installing BasicSR's official release through pip, with the user's own settings for it."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mat_arch.errors import InputError

VERSION = "1.4.2"
# BasicSR's setup.py looks in locals() for the version that exec() has defined. From Python 3.13 on, it is not there.
_SITECUSTOMIZE = f"""
import builtins, sys

def locals():
    frame = sys._getframe(1)
    if frame.f_code.co_name == "get_version":
        return {{"__version__": "{VERSION}", **frame.f_locals}}
    return frame.f_locals if isinstance(frame.f_locals, dict) else dict(frame.f_locals)

builtins.locals = locals
"""


def install_basicsr() -> None:
    """Left to itself, pip would fetch a second torch for the build, an OpenCV that needs libGL, and tb-nightly."""
    pip = [sys.executable, "-m", "pip", "install", "--use-pep517", "--no-build-isolation", "--no-deps"]
    with TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_SITECUSTOMIZE)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        if subprocess.run([*pip, f"basicsr=={VERSION}"], env=os.environ | {"PYTHONPATH": path}).returncode:
            raise InputError(
                "pip could not install BasicSR, for the reason above. If this environment has no pip, first run\n"
                f"    {sys.executable} -m ensurepip"
            )

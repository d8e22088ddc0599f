"""Install BasicSR into this environment, without its unnecessary dependencies."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mat_arch.errors import InputError, exit_on_input_error
from mat_arch.utils.parsers import command_parser

VERSION = "1.4.2"
# BasicSR's setup.py reads its version from locals() after exec(), which fails from Python 3.13 on. This patches it.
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
    """Install the official release with pip, without a second torch, an OpenCV that needs libGL, or tb-nightly."""
    pip = [sys.executable, "-m", "pip", "install", "--use-pep517", "--no-build-isolation", "--no-deps"]
    with TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_SITECUSTOMIZE)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        if subprocess.run([*pip, f"basicsr=={VERSION}"], env=os.environ | {"PYTHONPATH": path}).returncode:
            raise InputError(
                "pip could not install BasicSR, for the reason above. If this environment has no pip, first run\n"
                f"    {sys.executable} -m ensurepip"
            )


def main() -> None:
    command_parser("install_basicsr", __doc__, "", imports=False).parse_args()
    with exit_on_input_error():
        install_basicsr()


if __name__ == "__main__":
    main()

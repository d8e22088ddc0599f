"""Makes a clone in ComfyUI's `custom_nodes` folder a custom node, so that "Load Upscale Model" takes MAT's files."""

import sys
from importlib import import_module, util
from pathlib import Path

# A clone whose folder is named mat_arch is imported under the package's name, and must make way for it.
if __name__ == "mat_arch" or "mat_arch" not in sys.modules:
    # By its path, because on `sys.path` the clone's other folders could hide modules of the same name.
    _spec = util.spec_from_file_location("mat_arch", Path(__file__).parent / "mat_arch" / "__init__.py")
    sys.modules["mat_arch"] = util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["mat_arch"])

if "spandrel" in sys.modules:  # As it is in ComfyUI, which may lack the wrapt that the package's own hook needs.
    import_module("mat_arch.spandrel_arch")

NODE_CLASS_MAPPINGS: dict[str, type] = {}  # ComfyUI's own nodes do the rest.

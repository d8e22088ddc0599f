"""The `export` command: writes weights as ONNX, safetensors or the authors' `.pth`."""

from mat_arch.export.cli import main as main

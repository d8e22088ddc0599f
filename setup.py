from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="mat_arch",
    version="0.1.0",
    description="The Multi-Range Attention Transformer for image super-resolution, as a BasicSR plugin",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["mat_arch*"]),
    install_requires=(HERE / "requirements.txt").read_text().splitlines(),
    extras_require={"natten": ["natten"], "onnx": ["onnx", "onnxscript"]},
)

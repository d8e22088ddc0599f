import re
from pathlib import Path

from setuptools import find_namespace_packages, find_packages, setup

HERE = Path(__file__).parent
OPTIONS = ["mat_arch.options", *(f"mat_arch.options.{name}" for name in find_namespace_packages(HERE / "options"))]
(VERSION,) = re.findall(r'^__version__ = "(.+)"', (HERE / "mat_arch/__init__.py").read_text("utf-8"), re.MULTILINE)

setup(
    name="mat_arch",
    version=VERSION,
    description="The Multi-Range Attention Transformer for image super-resolution, as a BasicSR plugin",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="MIT AND CC-BY-SA-4.0",
    python_requires=">=3.14",
    # options/ travels inside the package, for `prepare options` and the quickstart.
    packages=[*find_packages(include=["mat_arch*"]), *OPTIONS],
    package_dir={"mat_arch.options": "options"},
    package_data={package: ["*.yml"] for package in OPTIONS}
    | {"mat_arch.weights": ["*.safetensors", "*.csv", "LICENSE"], "mat_arch.analyze": ["*.csv"]},
    entry_points={"console_scripts": ["mat-arch = mat_arch.__main__:main"]},
    install_requires=(HERE / "requirements.txt").read_text().splitlines(),
    extras_require={
        "lpips": ["torchmetrics>=1.9", "huggingface_hub"],
        "natten": ["natten"],
        "onnx": ["onnx", "onnx-ir", "onnxscript"],
    },
)

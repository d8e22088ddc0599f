"""Upscale images with the Multi-Range Attention Transformer, or train and test it."""

import sys
from argparse import ArgumentParser
from importlib import import_module

import mat_arch
from mat_arch.utils.parsers import SCRIPT

COMMANDS = {
    "upscale": "upscale image files or folders",
    "prepare": "build training sets and benchmarks, or copy out the option files",
    "train": "train a network from an option file",
    "test": "score weights on benchmarks",
    "export": "write weights as ONNX, safetensors or .pth",
    "analyze": "make the paper's tables and figures",
    "quickstart": "train and test a small run on sample photographs",
    "install_basicsr": "install BasicSR, which training and testing need",
}


def main() -> None:
    """Run `mat-arch COMMAND ...` as `python -m mat_arch.COMMAND ...`, and import no other command."""
    epilog = f"For a command's arguments and examples, run: {SCRIPT} COMMAND --help"
    parser = ArgumentParser(SCRIPT, description=__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"{SCRIPT} {mat_arch.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]  # The command parses the rest.
    import_module(f"mat_arch.{command}").main()


if __name__ == "__main__":
    main()

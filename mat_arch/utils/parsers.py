"""Build argument parsers whose --help ends with examples, and let commands print in any console encoding."""

import codecs
import io
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from functools import partial
from pathlib import Path
from typing import Any

SCRIPT = "mat-arch"
PRECISIONS = "fp32", "tf32", "bf16", "fp16"


def command_parser(command: str, description: str | None, *examples: str, imports: bool = True) -> ArgumentParser:
    """Return the parser for a command, named as the user started it. Each example gives only the arguments."""
    _replace_unprintable_characters()  # Here, because every command starts here, before it prints anything.
    program = f"{SCRIPT} {command}" if Path(sys.argv[0]).stem == SCRIPT else f"python -m mat_arch.{command}"
    parents = [_import_flag()] if imports else []
    return ArgumentParser(program, description=description, parents=parents, **_examples_epilog(program, *examples))


def subcommand_parsers(
    command: str, description: str | None, jobs: dict[str, tuple[str, str]]
) -> tuple[ArgumentParser, list[ArgumentParser]]:
    """Return a command's parser and its subparsers. `jobs` maps each subcommand to (what it writes, an example)."""
    examples = (f"{job} {example}" for job, (_, example) in jobs.items())
    parser = command_parser(command, description, *examples, imports=False)
    add = partial(parser.add_subparsers(dest="job", required=True).add_parser, parents=[_import_flag()])
    return parser, [
        add(job, help=text, description=f"Writes {text}.", **_examples_epilog(f"{parser.prog} {job}", example))
        for job, (text, example) in jobs.items()
    ]


def _import_flag() -> ArgumentParser:
    parser = ArgumentParser(add_help=False)
    text = "first import your own networks, layers, losses, metrics, datasets or models; may be repeated"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE_OR_MODULE", help=text)
    return parser


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda, cuda:N or mps (default: a GPU if one works)")


def _replace_unprintable_characters() -> None:
    """Where a legacy encoding such as cp437 lacks a character, print x for ×, and an escape for any other."""

    def replace(error: Any) -> tuple[str, int]:
        text = error.object[error.start : error.end].replace("×", "x")
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("mat_arch.replace", replace)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper) and codecs.lookup(stream.encoding).name != "utf-8":
            stream.reconfigure(errors="mat_arch.replace")


def _examples_epilog(program: str, *examples: str) -> dict[str, Any]:
    lines = (f"  {program} {arguments}".rstrip() for arguments in examples)
    return {"epilog": "\n".join(["examples:", *lines]), "formatter_class": RawDescriptionHelpFormatter}

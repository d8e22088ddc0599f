"""The commands' parsers, each with examples in its help."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from typing import Any


def command_parser(command: str, description: str | None, *examples: str) -> ArgumentParser:
    """For `python -m mat_arch.<command>`. An example is the arguments alone."""
    program = f"python -m mat_arch.{command}"
    return ArgumentParser(program, description=description, **_showing(program, *examples))


def job_parsers(
    command: str, description: str | None, jobs: dict[str, tuple[str, str]]
) -> tuple[ArgumentParser, list[ArgumentParser]]:
    """A command's parser, and one for each of its `jobs`, which are given as a description and an example."""
    parser = command_parser(command, description, *(f"{job} {example}" for job, (_, example) in jobs.items()))
    add = parser.add_subparsers(dest="job", required=True).add_parser
    return parser, [
        add(job, help=text, description=f"Writes {text}.", **_showing(f"{parser.prog} {job}", example))
        for job, (text, example) in jobs.items()
    ]


def _showing(program: str, *examples: str) -> dict[str, Any]:
    lines = (f"  {program} {arguments}".rstrip() for arguments in examples)
    return {"epilog": "\n".join(["examples:", *lines]), "formatter_class": RawDescriptionHelpFormatter}

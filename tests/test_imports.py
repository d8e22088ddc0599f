"""Imports point one way, in the order of docs/architecture.md."""

import ast
import re

from tests.tiny import ROOT

PACKAGE = ROOT / "mat_arch"
# The arch file's one optional import.
EXCEPTIONS = {("archs", "kernels")}


def layers():
    """The names in each row of the first table, from the top."""
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("\n## ")[0]
    return [re.findall(r"`(\w+)(?:\.py|/)`", row.split("|")[1]) for row in re.findall(r"^\| `.*", table, re.MULTILINE)]


def test_every_part_imports_only_from_the_rows_below_it():
    depth = {name: row for row, names in enumerate(layers()) for name in names}
    upward = set()
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert part in depth
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            others = {name.split(".")[1] for name in names if name.startswith("mat_arch.")} - {part}
            upward |= {(part, other) for other in others if depth[other] <= depth[part]}
    assert upward == EXCEPTIONS

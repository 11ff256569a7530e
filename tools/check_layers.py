"""Check that each layer imports only those before it, and that only the engine imports Detectron2."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    *("errors", "filesystem", "progress", "threads", "distributed", "weights", "geometry", "visualization"),
    *("ops", "runtime", "data", "demo", "modeling", "results", "evaluation", "serialization", "inference"),
    *("keypoints", "change", "engine", "cli"),
]
PACKAGE_DIRECTORY = Path(__file__).parents[1] / "d2q"


def list_imports(path: Path) -> Iterator[tuple[int, str]]:
    """The line number and dotted name of each import."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)


def find_violations() -> Iterator[str]:
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        layer = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        if layer.startswith("__"):
            continue
        forbidden = ["projects.", *(f"d2q.{later}." for later in LAYERS[LAYERS.index(layer) + 1 :])]
        forbidden += ["detectron2."] if layer != "engine" else []
        for line_number, module in list_imports(path):
            if f"{module}.".startswith(tuple(forbidden)):
                yield f"{path}:{line_number}: {layer} must not import {module}"


if __name__ == "__main__":
    sys.exit("\n".join(find_violations()) or None)

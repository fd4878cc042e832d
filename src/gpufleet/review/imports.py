"""Finds which of a repository's files a Pulumi program is made of, without running it."""

import ast
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpufleet.clouds import providers
from gpufleet.review.tree import Tree

_BUILT_IN_PROGRAM = "gpufleet.components.program"


def project_code(tree: Tree) -> dict[Path, object]:
    """Returns the project's program, in a form that is equal where only comments differ."""
    if tree.program is None:
        return {}
    code = _reachable(tree, [tree.program], [tree.program.parent, *tree.import_path])
    return {**code, Path("Pulumi.yaml"): {**tree.settings, "description": None}}


def job_code(tree: Tree) -> dict[Path, object]:
    """Returns the program that builds job files' fleets, in the form of `project_code`.

    It is empty unless the repository holds gpufleet.
    """
    return _reachable(tree, list(_files_of(_BUILT_IN_PROGRAM, tree.import_path)), tree.import_path)


def _reachable(tree: Tree, waiting: list[Path], search: Sequence[Path]) -> dict[Path, object]:
    found: dict[Path, object] = {}
    named: set[str] = set()
    while waiting:
        file = waiting.pop()
        is_ours = file.is_relative_to(tree.root) and file.is_file()
        if not is_ours or (name := file.relative_to(tree.root)) in found:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # Pulumi will say what is wrong
            found[name] = file.read_bytes()
            continue
        found[name] = ast.dump(module)
        if file.match(f"{_BUILT_IN_PROGRAM.replace('.', '/')}.py"):
            waiting += (path for part in _providers_parts() for path in _files_of(part, search))
        for node in ast.walk(module):
            waiting += _imported(node, file, search)
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                named.add(node.value.rpartition("/")[2])
    # A data file counts if the code names it. Project and stack files are compared by meaning.
    data = (n for n in tree.files if n.name in named and not n.name.startswith("Pulumi."))
    return {name: tree.content(name) for name in data if name.suffix != ".py"} | found


def _providers_parts() -> Iterator[str]:
    """Yields the modules that the built-in program loads by name, and so does not import."""
    for provider in providers():
        for part in (type(provider).__module__, provider.component, provider.options):
            if part:
                yield part.partition(":")[0]


def _imported(node: ast.AST, file: Path, search: Sequence[Path]) -> Iterator[Path]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from _files_of(alias.name, search)
    elif isinstance(node, ast.ImportFrom):
        roots = file.parents[node.level - 1 : node.level] if node.level else search
        for alias in node.names:
            yield from _files_of(".".join(filter(None, [node.module, alias.name])), roots)


def _files_of(module: str, search: Sequence[Path]) -> Iterator[Path]:
    """Yields every path at which the module, and the packages that hold it, could be."""
    for folder in search:
        for part in module.split("."):
            yield folder / f"{part}.py"
            if not (folder := folder / part).is_dir():
                break
            yield folder / "__init__.py"

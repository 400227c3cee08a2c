"""Properties of the source as a whole."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import endmark

ROOT = Path(endmark.__file__).parent
TREES = {
    ".".join(("endmark", *path.relative_to(ROOT).with_suffix("").parts)): ast.parse(path.read_bytes())
    for path in ROOT.rglob("*.py")
}


def imports_of(tree):
    """Late imports and those for type checkers too."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {name for node in nodes for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))}


def test_there_is_no_import_circle():
    TopologicalSorter({name: imports_of(tree) & TREES.keys() for name, tree in TREES.items()}).prepare()


def test_no_public_class_name_means_two_things():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []

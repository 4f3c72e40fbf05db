"""The source's shape. An import counts wherever it stands: in a function, or only for types."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
TREES = {
    ".".join(path.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): tree
    for top in ("client", "directions", "eval", "server")
    for path in (ROOT / top).rglob("*.py")
    if (tree := ast.parse(path.read_text()))
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in node.names:
                whole = f"{node.module}.{name.name}"
                yield whole if whole in TREES else node.module


GRAPH = {module: {*imports(tree)} & TREES.keys() for module, tree in TREES.items()}


def order(depth=None):
    """Of the modules, or of the folders at `depth`. A cycle raises an error that names it."""
    graph = defaultdict(set)
    for module, imported in GRAPH.items():
        here, *there = (".".join(name.split(".")[:depth]) for name in (module, *imported))
        graph[here] |= {*there} - {here}
    return list(TopologicalSorter(graph).static_order())


def test_no_modules_import_each_other():
    assert sorted(order()) == sorted(TREES)


def test_the_packages_import_one_way():
    assert order(depth=1)[:2] == ["steerline", "steerline_directions"]


def test_each_common_noun_names_one_class_at_most():
    classes = [n.name for t in TREES.values() for n in ast.walk(t) if isinstance(n, ast.ClassDef)]
    nouns = ["Plan", "Config", "Report", "Request", "Prompt", "Guard", "Capture"]
    assert [noun for noun in nouns if classes.count(noun) > 1] == []

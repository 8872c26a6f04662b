"""Holds the package to the table in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fp8cli"
PATHS = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
MODULES = {name: path for name, path in PATHS.items() if not name.endswith(".__init__")}
ROWS = re.findall(r"^\| (\d+) \| (.*?) \|", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
LEVELS = {name: int(level) for level, names in ROWS for name in re.findall(r"`([\w.]+)`", names)}


def imports_of(name):
    """Those inside functions too, but not those that only a type checker follows."""
    tree = ast.parse(MODULES[name].read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return {x.removeprefix("fp8cli.") for x in found if x.startswith("fp8cli.")} & MODULES.keys()


def level_of(name):
    """A module's own, or else its package's."""
    return LEVELS[max((x for x in LEVELS if f"{name}.".startswith(f"{x}.")), key=len)]


def test_imports_point_down():
    upward = [(name, other) for name in MODULES for other in imports_of(name) if level_of(other) > level_of(name)]
    assert upward == []


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter({name: imports_of(name) for name in MODULES}).static_order())
    assert order.index("errors") < order.index("cli")


def test_the_table_names_only_what_is_there():
    assert len(LEVELS) > 20
    assert [name for name in LEVELS if name not in MODULES and f"{name}.__init__" not in PATHS] == []

"""Holds the package to the table in docs/architecture.md."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import fp8cli

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fp8cli"
PATHS = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
MODULES = {name: path for name, path in PATHS.items() if not name.endswith(".__init__")}
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("\n## Layers\n")[2].partition("\n## ")[0]
ROWS = re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)
LEVELS = {name: level for level, names in enumerate(reversed(ROWS)) for name in re.findall(r"`(\w+)`", names)}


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


def layer_of(name):
    return name.partition(".")[0]


def test_a_folder_imports_only_from_rows_below_its_own():
    pairs = [(name, other) for name in MODULES.keys() - {"__init__"} for other in imports_of(name)]
    across = [(name, other) for name, other in pairs if layer_of(name) != layer_of(other)]
    assert len(across) > 100
    assert [(name, other) for name, other in across if LEVELS[layer_of(other)] >= LEVELS[layer_of(name)]] == []


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter({name: imports_of(name) for name in MODULES}).static_order())
    assert order.index("errors") < order.index("cli")


def test_the_table_names_every_folder_and_nothing_else():
    assert set(LEVELS) == set(map(layer_of, MODULES)) - {"__init__"}


def test_no_folder_hides_a_public_name():
    assert not set(LEVELS) & set(fp8cli.__all__)


def test_no_folder_is_a_long_flat_list():
    assert max(Counter(path.parent for path in MODULES.values()).values()) <= 16


def test_no_two_classes_share_a_name():
    nodes = [node for path in MODULES.values() for node in ast.walk(ast.parse(path.read_text()))]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_docs_name_exist():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = set(re.findall(r"`(\w+/[\w/]+\.py)`", text))
    assert len(names) > 40
    assert [name for name in names if not (PACKAGE / name).exists() and not (ROOT / name).exists()] == []

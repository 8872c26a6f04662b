"""Keeps private and version-dependent uses of other libraries inside `compat`."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fp8cli"
TREES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# A fused block takes the place of a transformers block, and reads the private state of its modules on every call.
CHECKED = {name: tree for name, tree in TREES.items() if not name.startswith(("compat/", "fusion/"))}
STANDARD_LIBRARY = {"_asdict", "_replace", "_fields", "_exit"}
INTERNAL_MODULES = r"(torch|transformers|peft|accelerate)\b.*\._|transformers\.(core_model_loading|integrations\.moe)"


def private_names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.keyword):
            yield node.arg
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


OURS = STANDARD_LIBRARY.union(*map(private_names_defined_in, CHECKED.values()))


def private_uses_in(tree):
    for node in ast.walk(tree):
        name = None
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            name = node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
        elif isinstance(node, ast.ImportFrom):
            paths = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (path for path in paths if re.match(INTERNAL_MODULES, path))
        elif isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(".__version__"):
            yield ast.unparse(node)
        if isinstance(name, str) and re.match("_[A-Za-z]", name) and name not in OURS:
            yield name


def test_only_compat_uses_what_is_private_to_other_libraries():
    assert [(name, use) for name, tree in CHECKED.items() for use in private_uses_in(tree)] == []


@pytest.mark.parametrize(
    "code",
    [
        "torch._scaled_mm(a, b)",
        "getattr(module, '_is_expert_parallel', False)",
        "from torch._dynamo import config",
        "torch.__version__ >= '2.13'",
    ],
)
def test_each_kind_of_private_use_is_found(code):
    assert len(list(private_uses_in(ast.parse(code)))) == 1


def test_each_compat_module_names_the_versions_that_it_covers():
    modules = {name: tree for name, tree in TREES.items() if re.match(r"compat/(?!__init__)", name)}
    assert modules
    assert [name for name, tree in modules.items() if not re.search(r"Covers \w+ \d", ast.get_docstring(tree))] == []

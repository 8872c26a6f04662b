"""Reads from a module's source how its `forward` uses its children.

A parent that multiplies by `self.child.weight` never runs the child's `forward`, so converting that child
would change nothing. The source tells this without weights, inputs or a GPU.
"""

import ast
import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fp8cli.compat.modules import children_of

ChildPath = tuple[str, ...]  # self.layers[i].proj is ("layers", "*", "proj")
Condition = tuple[ast.expr, bool]  # an enclosing `if`, and which of its branches

_METADATA = {"dtype", "device", "shape", "size", "ndim", "is_cuda", "requires_grad", "numel", "new_zeros"}
# These read weights only on an inference fast path, and call their layers in training.
_CALL_WHEN_TRAINING = (nn.TransformerEncoderLayer, nn.TransformerEncoder)
_SETTING_NODES = (ast.Attribute, ast.Name, ast.Constant, ast.Compare, ast.cmpop, ast.UnaryOp, ast.Not, ast.Load)


@dataclass
class Usage:
    weight_reads: list[tuple[ChildPath, tuple[Condition, ...]]] = field(default_factory=list)
    # The source of the argument that each child is called with.
    inputs: dict[ChildPath, str] = field(default_factory=dict)
    calls: set[ChildPath] = field(default_factory=set)  # of children, and of their methods


def reader_of_weight(ancestors: Sequence[nn.Module], path: Sequence[str]) -> nn.Module | None:
    """Return the first ancestor that, as configured, may compute with the weight of the module at `path`.

    An ancestor runs its `forward`, and any other method that those above it call.
    """
    path = tuple("*" if part.isdigit() else part for part in path)
    usages: list[Usage] = []
    for depth, ancestor in enumerate(ancestors):
        methods = {x[-1] for above, usage in enumerate(usages) for x in usage.calls if x[:-1] == path[above:depth]}
        usages.append(_usage_of(ancestor, methods))
        if type(ancestor) not in _CALL_WHEN_TRAINING and any(
            read == path[depth:] and all(_evaluate(test, ancestor) in (branch, None) for test, branch in conditions)
            for read, conditions in usages[-1].weight_reads
        ):
            return ancestor
    return None


def children_sharing_input(parent: nn.Module, child: str) -> int:
    """Return how many linear children, this one included, are called on the same tensor: 3 for q, k and v."""
    inputs = {
        path[0]: source
        for path, source in _usage_of(parent).inputs.items()
        if len(path) == 1 and isinstance(children_of(parent).get(path[0]), nn.Linear)
    }
    return Counter(inputs.values())[inputs[child]] if child in inputs else 1


def _usage_of(module: nn.Module, methods: Iterable[str] = ()) -> Usage:
    cls: type = type(module)
    return _usage_of_class(cls, ("forward", *sorted(methods)))


@functools.cache
def _usage_of_class(cls: type, methods: tuple[str, ...]) -> Usage:
    """Scan these methods of a class, and every other method that they can reach."""
    usage = Usage()
    for function in reachable_methods(cls, methods):
        _scan(function, usage)
    return usage


def reachable_methods(cls: type, methods: Iterable[str]) -> Iterator[Any]:
    """Yield the functions of these methods of a class, and of every other method that they name."""
    pending, seen = list(methods), set()
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        for base in cls.__mro__:
            function = vars(base).get(name)
            function = getattr(function, "fget", function)
            if base is nn.Module or not inspect.isfunction(function):
                continue
            function = inspect.unwrap(function)
            names = function.__code__.co_names
            pending.extend(names)
            yield function
            if "super" not in names:
                break


def _scan(function: Any, usage: Usage) -> None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        # There is no source, as at a prompt. If the code names `weight`, it might be that of any child that it names.
        names = function.__code__.co_names
        usage.weight_reads += [((name,), ()) for name in names if "weight" in names]
        return
    for node, outer, conditions in _walk(tree, tree, ()):
        if isinstance(node, ast.Attribute) and node.attr == "weight" and not _only_inspects(outer):
            usage.weight_reads.append((_path_from_self(node.value), conditions))
        elif isinstance(node, ast.Call) and (called := _path_from_self(node.func)):
            usage.calls.add(called)
            if len(node.args) == 1:
                usage.inputs[called] = ast.unparse(node.args[0])


def _walk(
    node: ast.AST, outer: ast.AST, conditions: tuple[Condition, ...]
) -> Iterator[tuple[ast.AST, ast.AST, tuple[Condition, ...]]]:
    yield node, outer, conditions
    for child in ast.iter_child_nodes(node):
        inner = conditions
        if isinstance(node, ast.If) and child is not node.test:
            inner += ((node.test, child in node.body),)
        yield from _walk(child, node, inner)


def _only_inspects(outer: ast.AST) -> bool:
    if isinstance(outer, ast.Call):
        return ast.unparse(outer.func).rpartition(".")[2] in ("isinstance", "hasattr", "type_as", "to")
    return isinstance(outer, ast.Attribute) and outer.attr in _METADATA


def _path_from_self(node: ast.AST) -> ChildPath:
    """Return the attribute path of an expression, or an empty one unless it starts at `self`."""
    path: ChildPath = ()
    while isinstance(node, ast.Attribute | ast.Subscript):
        path = (node.attr if isinstance(node, ast.Attribute) else "*", *path)
        node = node.value
    return path if isinstance(node, ast.Name) and node.id == "self" else ()


def _evaluate(test: ast.expr, module: nn.Module) -> bool | None:
    """Evaluate a condition on the module's settings, such as `self.pretraining_tp > 1`. Return None for others."""
    if isinstance(test, ast.BoolOp):
        values = [_evaluate(value, module) for value in test.values]
        deciding = isinstance(test.op, ast.Or)
        return deciding if deciding in values else None if None in values else not deciding
    nodes = list(ast.walk(test))
    if not all(isinstance(node, _SETTING_NODES) and getattr(node, "attr", "") != "training" for node in nodes):
        return None
    try:
        # Only attributes of `self`, constants and comparisons get here: nothing is called.
        return bool(eval(compile(ast.Expression(test), "<condition>", "eval"), {"__builtins__": {}, "self": module}))
    except Exception:
        return None

"""Finds a buffer that a model's forward pass replaces with a copy in another dtype, as CTRL does with its positions.

Under compressed-tensors, assigning to a buffer copies the values into the old tensor, which keeps its dtype. The
model's activations then become float32, and its next bf16 layer raises an error.
"""

import ast
import contextlib
import functools
import inspect
import textwrap

import torch
from torch import nn

from fp8cli.model.usage import reachable_methods

_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")


def recast_buffer(model: nn.Module) -> str | None:
    """Return the name of such a buffer of a bf16 model, if it has one."""
    buffers = {name for name, x in model.named_buffers() if x.is_floating_point() and x.dtype != torch.bfloat16}
    modules = model.named_modules() if buffers else ()
    names = (f"{name}.{path}".lstrip(".") for name, x in modules for path in _recast_attributes(type(x)))  # type: ignore[arg-type]
    return next((name for name in names if name in buffers), None)


@functools.cache
def _recast_attributes(cls: type) -> list[str]:
    """Return the path from `self` of each attribute that a forward pass sets to a cast of itself."""
    assignments = [pair for node in _nodes_of(cls, "forward") for pair in _assignments(node)]
    casts = {(target, x) for target, value in assignments for node in ast.walk(value) for x in _cast_by(node, cls)}
    return [
        target.removeprefix("self.")
        for target, value in assignments
        # The cast may reach the attribute through a local variable.
        if target.startswith("self.") and {(target, target), (ast.unparse(value), target)} & casts
    ]


def _nodes_of(cls: type, method: str) -> list[ast.AST]:
    """Return the syntax nodes of a method, and of the others that it calls."""
    nodes: list[ast.AST] = []
    for function in reachable_methods(cls, (method,)):
        with contextlib.suppress(OSError, SyntaxError):  # It has no source.
            nodes += ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return nodes


def _cast_by(node: ast.AST, cls: type) -> list[str]:
    """Return the source of what a node may cast, itself or by passing it to a method of `cls` that casts."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), method), args) if any(map(_cast_tensor, _nodes_of(cls, method))):
            return [ast.unparse(x) for x in args]
    return list(filter(None, [_cast_tensor(node)]))


def _assignments(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """Return the source of each target that a node assigns to, with the value."""
    match node:
        case ast.Assign(targets, value):
            return [(ast.unparse(target), value) for target in targets]
        case ast.Call(ast.Attribute(owner, "register_buffer"), [ast.Constant(str(name)), value, *_]):
            return [(f"{ast.unparse(owner)}.{name}", value)]
    return []


def _cast_tensor(node: ast.AST) -> str | None:
    """Return the source of the tensor whose dtype a call may change, or None if it is no such call."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CASTS):
        return None
    arguments = [*node.args, *(x.value for x in node.keywords if x.arg == "dtype")]
    only_moves = node.func.attr == "to" and all(
        isinstance(x, ast.Constant) or ast.unparse(x).endswith("device") for x in arguments
    )
    tensor = node.func.value
    while isinstance(tensor, ast.Call) and isinstance(tensor.func, ast.Attribute):  # as in x.to(device).to(dtype)
        tensor = tensor.func.value
    return None if only_moves else ast.unparse(tensor)

"""Tells whether a subclass of `nn.Linear`, such as Falcon's, computes `F.linear` and nothing else.

Running it on sample inputs would miss a forward that depends on a setting, the mode or the input's shape. So its code
may name nothing through which it could read those, and it is then run on symbols, which give its exact formula.
"""

import dis
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fp8cli.compat.modules import original_class

# A subclass may define these methods. Any other could change what a call does, or what is saved.
_HARMLESS_METHODS = {"__init__", "forward", "reset_parameters", "extra_repr", "__repr__", "__annotate_func__"}
_GLOBALS = {"torch": torch, "nn": nn, "F": F, "functional": F, "super": super}
_ATTRIBUTES = {"weight", "bias", "T", "mT", "t", "matmul", "linear", "forward"}


class _Symbol:
    """Stands for a tensor, and spells out what is computed from it. Any operation that it lacks raises."""

    def __init__(self, formula: str) -> None:
        self.formula = formula

    def t(self) -> "_Symbol":
        return _Symbol(f"{self.formula}.T")

    def matmul(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(f"({self.formula} @ {other.formula})")

    def __add__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(f"({' + '.join(sorted((self.formula, other.formula)))})")

    def _refuse(self, *_: Any) -> bool:
        raise TypeError("a branch depends on a tensor's values")

    T = mT = property(t)
    __matmul__, __bool__, __eq__ = matmul, _refuse, _refuse

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> "_Symbol":
        return {F.linear: _linear, torch.matmul: cls.matmul}[function](*args, **(kwargs or {}))  # type: ignore[operator]


def _linear(input: _Symbol, weight: _Symbol, bias: _Symbol | None = None) -> _Symbol:
    return input @ weight.t() if bias is None else input @ weight.t() + bias


@functools.cache
def computes_linear(cls: type) -> bool:
    """Return whether calling an instance gives `F.linear(x, self.weight, self.bias)`, with and without a bias."""
    if not issubclass(cls, nn.Linear) or not all(_is_plain(x) for x in cls.__mro__ if x not in nn.Linear.__mro__):
        return False
    x, weight, layer = _Symbol("x"), _Symbol("weight"), object.__new__(cls)
    for bias in (None, _Symbol("bias")):
        vars(layer).update(weight=weight, bias=bias)
        try:
            if layer.forward(x).formula != _linear(x, weight, bias).formula:  # type: ignore[arg-type, attr-defined]
                return False
        except Exception:
            return False
    return True


def adds_own_bias(layer: nn.Module) -> bool:
    """Return whether a subclass adds a bias in its own code, which may round twice where `F.linear` rounds once."""
    cls = original_class(layer)
    return computes_linear(cls) and cls.forward is not nn.Linear.forward and layer.bias is not None


def _is_plain(cls: type) -> bool:
    """Return whether a class adds no method or property that matters, other than a self-contained forward."""
    members = vars(cls)
    methods = {name for name, x in members.items() if hasattr(x, "__get__") and not inspect.isgetsetdescriptor(x)}
    return methods <= _HARMLESS_METHODS and ("forward" not in members or _is_self_contained(members["forward"]))


def _is_self_contained(forward: Any) -> bool:
    """Return whether a function can read nothing but its one input, the weight, the bias and torch's matmuls."""
    if not inspect.isfunction(forward):
        return False
    code = forward.__code__
    # A closure, an inner function or an `except` clause could hide a branch from the symbols.
    if set(code.co_freevars) - {"__class__"} or any(map(inspect.iscode, code.co_consts)) or code.co_exceptiontable:
        return False
    read = {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
    if not all(name in _GLOBALS and forward.__globals__.get(name, _GLOBALS[name]) is _GLOBALS[name] for name in read):
        return False
    takes_one_input = code.co_argcount == len(inspect.signature(forward, follow_wrapped=False).parameters) == 2
    return takes_one_input and set(code.co_names) <= {*_ATTRIBUTES, *_GLOBALS}

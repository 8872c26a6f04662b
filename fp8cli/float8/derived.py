"""Float8 classes that are made at run time, as subclasses of a model's own classes."""

import functools
from typing import Any, ClassVar

import torch

from fp8cli.errors import Fp8Error
from fp8cli.float8.linear import Float8Layer, Float8Linear
from fp8cli.model.linear_subclasses import computes_linear
from fp8cli.model.obstacles import UNKNOWN_CLASS


class DerivedLayer(Float8Layer):
    """The base of a mixin that `derived_class` puts in front of a model's class."""

    mixin: ClassVar[type["DerivedLayer"]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "mixin" not in vars(type(self)):  # A further subclass, as for a stored weight, must not lose its class.
            return super().__reduce_ex__(protocol)
        # Pickle cannot find the class by its name, so loading makes it again.
        return _new_layer, (self.mixin, self.plain_class), self.__getstate__()


@functools.cache
def derived_class(mixin: type[DerivedLayer], cls: type) -> type[DerivedLayer]:
    return type(f"Float8{cls.__name__}", (mixin, cls), {"plain_class": cls, "mixin": mixin, "__module__": __name__})


def _new_layer(mixin: type, cls: type) -> Any:
    return object.__new__(derived_class(mixin, cls))


class Float8LinearSubclass(DerivedLayer, Float8Linear):
    """The mixin for a subclass of `nn.Linear` that `computes_linear`."""

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())  # Each subclass has its own name for the input.
        return self.float8_product(x)


def linear_class(cls: type) -> type[DerivedLayer]:
    """Return the float8 class for a subclass of `nn.Linear`."""
    if not computes_linear(cls):  # The plan was made on a model that had another class here.
        raise Fp8Error(f"{cls.__name__} {UNKNOWN_CLASS}, so it cannot be converted. Plan this model afresh.")
    return derived_class(Float8LinearSubclass, cls)

"""Float8 training for Hugging Face models. The names in `__all__` are the public API."""

from typing import TYPE_CHECKING, Any

from fp8cli.errors import Fp8Error

if TYPE_CHECKING:
    from fp8cli.api import Plan, convert, load, plan, revert

__version__ = "0.1.0"
__all__ = ["Fp8Error", "Plan", "convert", "load", "plan", "revert"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing the package does not import torch.
    if name in __all__:
        from fp8cli import api

        return getattr(api, name)
    raise AttributeError(f"module 'fp8cli' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

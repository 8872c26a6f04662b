"""Packages that only some users need."""

import importlib.util

from fp8cli.errors import Fp8Error


def require_extra(package: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Fp8Error(f"{purpose} needs the extra fp8cli[{extra}]. Run: pip install {package}")

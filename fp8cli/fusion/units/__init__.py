"""The registry of fused units. A unit's file has its pattern, its formula, its forward and backward, and its cost."""

from fp8cli.fusion.units.base import Unit
from fp8cli.fusion.units.linears import Linears
from fp8cli.fusion.units.mlp import Mlp
from fp8cli.fusion.units.residual import LoneNorm, Residual
from fp8cli.fusion.units.rotary import Rotary

# The units claim ops in this order, so the larger ones come first.
UNITS: tuple[type[Unit], ...] = (Mlp, Linears, Rotary, Residual, LoneNorm)

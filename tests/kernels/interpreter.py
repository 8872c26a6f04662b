"""Runs Triton kernels on CPU tensors, in Triton's interpreter, for the length of one test.

TRITON_INTERPRET=1 would choose the interpreter as each kernel is decorated, and so for the whole process, in which
other tests compile the same kernels. `interpreting` redirects their launches instead. It also replaces the operations
in which the interpreter differs from a GPU, so that the comparisons need no wider tolerances than they have there.
"""

import contextlib
import dataclasses
import functools
import warnings
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8cli.fusion.intercepting import flat_arguments, tensors_among

TORCH_DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
BUILDER = interpreter.interpreter_builder
STOCK = interpreter.InterpreterBuilder


def to_torch(handle):
    """Return the values of a float tensor. The interpreter holds bf16 and float8 as unsigned integers."""
    return torch.from_numpy(handle.data.copy()).view(TORCH_DTYPES[handle.dtype.name])


def to_handle(values, dtype):
    data = values.to(TORCH_DTYPES[dtype.name]).view(torch.uint8).numpy()
    return interpreter.TensorHandle(data.view(interpreter._get_np_dtype(dtype)), dtype)


def convert_float(source, dtype, rounding=None):
    """Convert through torch. The interpreter truncates to bf16, and rounds float8's ties and subnormals wrongly."""
    values, dtype = to_torch(source).double(), dtype.scalar
    if dtype.is_fp8():  # A GPU's conversion saturates.
        limit = torch.finfo(TORCH_DTYPES[dtype.name]).max
        values = values.clamp(-limit, limit)
    if rounding is not None and rounding.name == "RTZ":
        nearest = values.to(TORCH_DTYPES[dtype.name])
        values = torch.where(nearest.abs() > values.abs(), nearest.nextafter(torch.zeros_like(nearest)), nearest)
    return to_handle(values, dtype)


def binary_op(left, right, operation):
    """Compute with bf16 operands in float32. The interpreter would take their bits for integers."""
    if left.dtype != tl.bfloat16:
        return STOCK.binary_op(BUILDER, left, right, operation)
    result = operation(to_torch(left).float().numpy(), to_torch(right).float().numpy())
    if result.dtype == bool:
        return interpreter.TensorHandle(result, tl.int1)
    return to_handle(torch.from_numpy(result), tl.bfloat16)


def dot(left, right, total, *_):
    return to_handle(to_torch(left).float() @ to_torch(right).float() + to_torch(total), total.dtype)


CORRECTIONS = {
    "create_dot": dot,
    "create_fp_to_fp": convert_float,
    "create_fp_trunc": convert_float,
    "create_fp_ext": convert_float,
    "binary_op": binary_op,
    "get_bf16": lambda value: to_handle(torch.tensor([value]), tl.bfloat16),
    # On a GPU, tl.minimum and tl.maximum ignore a NaN.
    "create_minnumf": lambda left, right: binary_op(left, right, np.fmin),
    "create_maxnumf": lambda left, right: binary_op(left, right, np.fmax),
    # These are the functions that the references call. NumPy's differ from them in the last bit.
    "create_exp2": lambda x: to_handle(to_torch(x).exp2(), x.dtype),
    "create_precise_sqrt": lambda x: to_handle(to_torch(x).sqrt(), x.dtype),
    # The overflow checks take much of the time, and report nothing outside Triton's debug mode.
    "options": dataclasses.replace(BUILDER.options, sanitize_overflow=False),
}


@functools.cache
def interpreted(function):
    """Return a jit function as the interpreter rewrites it. Rewriting adds globals, so it works on a copy."""
    # The executor adapts only those modules of triton.language that it finds among the globals.
    copy = FunctionType(function.__code__, function.__globals__ | {"tl": tl, "core": tl.core})
    return interpreter.FunctionRewriter(copy).rewrite_ast()


def check_bounds(pointers, mask, tensors):
    """Fail if an unmasked address lies in the storage of none of a launch's tensors, before it can corrupt memory."""
    stray = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
    for storage in (tensor.untyped_storage() for tensor in tensors):
        stray &= (pointers.data < storage.data_ptr()) | (pointers.data >= storage.data_ptr() + storage.nbytes())
    assert not stray.any(), f"{stray.sum()} addresses are out of bounds"


@contextlib.contextmanager
def interpreting():
    """Interpret every launch as if for sm90, and yield the set that collects the names of the launched kernels."""
    launched, tensors = set(), []

    def run(kernel, *args, grid, warmup, **kwargs):
        launched.add(kernel.__name__)
        arguments = [x.base if isinstance(x, TensorDescriptor) else x for x in flat_arguments(args, kwargs)]
        tensors[:] = tensors_among(arguments)
        interpreter.GridExecutor(interpreted(kernel.fn), kernel.arg_names, grid)(*args, **kwargs)

    def bounds_checked(name, pointers_at, mask_at):
        def access(*args, **kwargs):
            check_bounds(args[pointers_at], args[mask_at], tensors)
            return getattr(STOCK, name)(BUILDER, *args, **kwargs)

        return access

    accesses = [("create_masked_load", 0, 1), ("create_masked_store", 0, 2), ("create_atomic_rmw", 1, 3)]
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy warns of the NaN and inf that the tests pass in.
        patch.setattr(triton.JITFunction, "run", run)
        patch.setattr(
            triton.JITFunction, "__call__", lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
        )
        patch.setattr(triton.runtime.driver, "_active", driver)
        for name, correction in CORRECTIONS.items():
            patch.setattr(BUILDER, name, correction, raising=name != "get_bf16")
        for name, *positions in accesses:
            patch.setattr(BUILDER, name, bounds_checked(name, *positions))
        yield launched

"""Calls from generated code into C: the C library, SciPy's special functions, LAPACK and NumPy's distributions.

SciPy publishes its functions' addresses in the capsules of its Cython modules. None of them needs the GIL.
"""

import ctypes
import functools
import importlib
import re

import numpy as np

from tapewire.executor.compiler.native.llvm.ir import IrFunction, Value, outlined
from tapewire.executor.runtime.runner import BLAS
from tapewire.wire.dtypes import FLOAT64

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_SCIPY_SPECIAL = "scipy.special."


def _callee(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


@functools.cache
def _exported(module: str, name: str, signature: str) -> str:
    """A Cython function may have a variant for each of several types. The signature begins that of the one wanted."""
    capsules = importlib.import_module(module).__pyx_capi__
    BLAS.apply()  # SciPy brings a BLAS of its own, which may have been loaded just now
    for key, capsule in capsules.items():
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key) and _capsule_name(capsule).startswith(signature.encode()):
            return _callee(_capsule_pointer(capsule, _capsule_name(capsule)))
    raise LookupError(f"{module} exports no {name} of the form {signature}...)")


def _scalar_call(name: str, arguments: list[Value]) -> Value:
    code = arguments[0].code
    if not name.startswith(_SCIPY_SPECIAL):
        return Value(code, code.call("double", name, *arguments), FLOAT64)
    signature = f"double ({'double, ' * len(arguments)}int __pyx_skip_dispatch"
    callee = _exported("scipy.special.cython_special", name.removeprefix(_SCIPY_SPECIAL), signature)
    return Value(code, code.call_target("double", callee, *arguments, "i32 0"), FLOAT64)


def from_c(name: str, *operands: Value) -> Value:
    """A scalar function, called in double precision for one lane after another.

    The name is one of the C library's, such as "hypot", or one such as "scipy.special.erfcx".
    """

    def body(*given: Value) -> Value:
        code, dtype, lanes = given[0].code, given[0].dtype, given[0].lanes
        places = [code.stack(f"[{lanes} x double]") for _ in given]
        for place, x in zip(places, given, strict=True):
            code.store(place, x if dtype == FLOAT64 else x.converted("fpext", FLOAT64))
        with code.loop(0, lanes) as lane:
            arguments = [code.load(code.at(place, lane, FLOAT64), FLOAT64) for place in places]
            code.store(code.at(places[0], lane, FLOAT64), _scalar_call(name, arguments))
        results = code.load(places[0], FLOAT64, lanes)
        return results if dtype == FLOAT64 else results.converted("fptrunc", dtype)

    return outlined((from_c, name), body, operands)


def call_fortran(code: IrFunction, library: str, name: str, *arguments: str | Value) -> None:
    """Calls a routine of "blas" or "lapack". A string is a pointer, and a value is passed by reference."""
    pointers = []
    for argument in arguments:
        if isinstance(argument, Value):
            code.store(place := code.stack("i64"), argument)
        pointers.append(f"ptr {place if isinstance(argument, Value) else argument}")
    code.call_target("void", _exported(f"scipy.linalg.cython_{library}", name, "void ("), *pointers)


@functools.cache
def numpy_distribution(name: str) -> str | None:
    """A function of NumPy's C API for random numbers, found as its manual's CFFI example does. A build may hide it."""
    library = ctypes.CDLL(importlib.import_module(f"{np.random.__name__}._generator").__file__)
    address = ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value  # type: ignore[arg-type]
    return _callee(address) if address else None

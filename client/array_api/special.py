"""Special functions under SciPy's names. They are no part of the standard, but `scipy.special` looks for them here.

Without one, it would compute in NumPy, where no tape can follow.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapewire.client.array_api.creation import asarray
from tapewire.client.array_api.table import named, part
from tapewire.client.dispatch.session import Session
from tapewire.executor.ops.notation import first_tensor, op
from tapewire.library.functions import FUNCTIONS
from tapewire.library.operands import inexact, select


def _keeping_nan(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Here a factor of 0 hides a NaN, and in SciPy it does not."""
    return lambda x, y: select(op("IsNan", y), math.nan, function(x, y))


def _entr(x: Any) -> Any:
    return select(x < 0, -math.inf, -op("Xlogy", x, x))


def _fdtrc(dfn: Any, dfd: Any, x: Any) -> Any:
    tail = op("Betainc", dfd / 2, dfn / 2, dfd / (dfd + dfn * x))
    tail = select(x == math.inf, 0, select(dfn == math.inf, math.nan, tail))
    return select((dfn > 0) & (dfd > 0) & (x >= 0), tail, math.nan)


_SAME_NAME = "betainc cbrt erf erfc erfcx erfinv exp2 gamma gammainc gammaincc i0 i1 log_ndtr logit ndtr ndtri sinc"
_FUNCTIONS: dict[str, Any] = {
    **{name: FUNCTIONS[name] for name in _SAME_NAME.split()},
    "expit": FUNCTIONS["sigmoid"],
    "gammaln": FUNCTIONS["lgamma"],
    "psi": FUNCTIONS["digamma"],
    **{name: _keeping_nan(FUNCTIONS[name]) for name in ("xlogy", "xlog1py")},
    "entr": _entr,
    "fdtrc": _fdtrc,
}


def _as_in_scipy(name: str) -> Callable[..., Any]:
    def function(session: Session, *arguments: Any) -> Any:
        given = [x if type(x) in (int, float) else asarray(session, x) for x in arguments]
        given = inexact(*given) if first_tensor(given) is not None else [asarray(session, float(x)) for x in given]
        if given[0].dtype.kind != "c":
            return _FUNCTIONS[name](*given)
        from scipy import special

        return asarray(session, getattr(special, name)(*map(np.asarray, given)))

    return named(function, name)


for _name in _FUNCTIONS:
    part("`special`, for SciPy", "special")(_as_in_scipy(_name))

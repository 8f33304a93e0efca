"""From a `fit` or a `minimize` request to its answer."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tapewire.solvers.fitting.descent import Descent, Point
from tapewire.solvers.fitting.estimates import Outcome, covariance_of
from tapewire.solvers.fitting.laplace import Laplace
from tapewire.solvers.fitting.least_squares import LeastSquares
from tapewire.solvers.host import Host
from tapewire.solvers.objective import Asked, Objective, with_gradient, with_hessian, with_jacobian
from tapewire.solvers.reported import Reported
from tapewire.solvers.unknowns import Layout, Unknowns, unknowns_of
from tapewire.wire import commands
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.replies import Estimated, Progress

# Of a vector of unknowns: what L-BFGS-B remembers, and the search's own points.
_VECTORS_OF_A_SEARCH = 50


class _Exact:
    """The function as it is. Its Hessian is traced when it is first needed."""

    precision = 1e-11

    def __init__(self, host: Host, unknowns: Unknowns) -> None:
        self._host, self._groups = host, (unknowns.names,)
        self._first = Objective(host, Asked(with_gradient, self._groups), unknowns.start)
        self._second: Objective | None = None
        self.facts = self._first.facts

    def start(self, x: Array) -> Point:
        value, gradient = self._first.at_start(x)
        return Point(x, float(value), gradient)

    def at(self, x: Array) -> Point | None:
        return None if (found := self._first(x)) is None else Point(x, float(found[0]), found[1])

    def hessian(self, point: Point) -> Array | None:
        self._second = self._second or Objective(self._host, Asked(with_hessian, self._groups), point.x)
        return None if (found := self._second(point.x)) is None else found[1]


def fit(host: Host, request: commands.LeastSquares) -> Estimated:
    unknowns = _unknowns(host, request)
    objective = Objective(host, Asked(with_jacobian, (unknowns.names,), residuals=True), unknowns.start)
    if (count := objective.results[0].size) < min(2, unknowns.layout.size):
        raise InvalidArgumentError(
            f"fit needs the residuals, but the value has {count} element(s); leave out the sum and the square, or "
            "use minimize."
        )
    reported = Reported(host, request.report, [unknowns], with_errors=True)
    outcome = LeastSquares(objective, unknowns, request.max_iterations, _progress(host)).run()
    assert outcome.curvature is not None
    values, gradients = reported.at(outcome.x)
    dof = count - int(np.count_nonzero(~outcome.curvature.flat))
    covariance = covariance_of(outcome.curvature, gradients, outcome.value / dof if dof else math.nan)
    answer = _answer(outcome, unknowns, reported.layout, values, covariance, objective.facts.warnings)
    answer.dof = dof
    if not dof:
        hint = " If the formula sums the squares itself, leave out the sum and the square, or use minimize."
        answer.warnings.append(
            "There are no more residuals than unknowns, so nothing is left to estimate errors from."
            + hint * (count == 1)
        )
    return answer


def minimize(host: Host, request: commands.Minimization) -> Estimated:
    unknowns = _unknowns(host, request, request.random)
    random = [unknowns_of(host, "random", request.random, {}, {})] if request.random else []
    host.reserve("the search", _VECTORS_OF_A_SEARCH * sum(x.start.nbytes for x in (unknowns, *random)))
    function = Laplace(host, unknowns, *random) if random else _Exact(host, unknowns)
    reported = Reported(host, request.report, [unknowns, *random], request.errors)
    outcome = Descent(function, unknowns, request.max_iterations, _progress(host)).run(request.errors)
    mode = function.mode(outcome.x) if isinstance(function, Laplace) else None
    values, *gradients = reported.at(outcome.x, *([mode.u] if mode else []))
    covariance = None
    if request.errors and outcome.curvature is None:
        covariance = np.full((unknowns.layout.size + len(values),) * 2, math.nan)
    elif request.errors and outcome.curvature is not None:
        by_random = gradients[1] if mode and gradients[1].any() else None
        if by_random is not None and isinstance(function, Laplace):
            gradients[0] = gradients[0] + by_random @ function.slopes_of_mode(function.start(outcome.x))
        covariance = covariance_of(outcome.curvature, gradients[0])
        if by_random is not None and mode:  # the effects' own spread around their modes
            covariance[-len(values) :, -len(values) :] += by_random @ np.transpose(
                list(map(mode.factor.solve, by_random))
            )
    answer = _answer(outcome, unknowns, reported.layout, values, covariance, function.facts.warnings)
    if request.errors and outcome.curvature is None:
        answer.warnings.append("The Hessian is not finite at this point, so there are no errors.")
    if mode:
        answer.solution |= random[0].layout.split(mode.u)
    return answer


def _unknowns(host: Host, request: commands.Estimation, random: Sequence[str] = ()) -> Unknowns:
    """A name that is `random` too is integrated out, and not searched."""
    if bounded := [name for name in random if name in request.lower or name in request.upper]:
        raise InvalidArgumentError(f"{shown(bounded[0])} is random, so it can have no bounds; transform it instead.")
    names = [name for name in request.wrt if name not in random]
    return unknowns_of(host, "wrt", names, request.lower, request.upper)


def _progress(host: Host) -> Callable[[int, float], None]:
    return lambda iterations, value: host.report(Progress("searching", iterations, value=value))


def _answer(
    outcome: Outcome, unknowns: Unknowns, reported: Layout, values: Array, covariance: Array | None, habits: list[str]
) -> Estimated:
    layout = unknowns.layout + reported
    solution = layout.split(np.concatenate([outcome.x, values]))
    warnings = outcome.warnings(unknowns.layout) + habits
    answer = Estimated(
        solution, np.float64(outcome.value), outcome.converged, outcome.message, outcome.iterations, warnings
    )
    if covariance is not None:
        answer.std_errors, answer.covariance = layout.split(np.sqrt(np.diagonal(covariance))), layout.blocks(covariance)
    return answer

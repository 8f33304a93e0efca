"""The log density that NUTS calls, and the points that its chains start from."""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tapewire.executor.compiler.routines import routine_for, steady_plan_for
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.kernels import TIME_SLICE_S, Routine
from tapewire.gradients.functions.tracing import ConcreteFunction
from tapewire.gradients.masks.step import Mode
from tapewire.solvers.host import BadStartError, Host
from tapewire.solvers.objective import Asked, Facts, Plan, with_gradient
from tapewire.solvers.sampling.support import FLAT, Support, Unconstrained
from tapewire.solvers.unknowns import Unknowns
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError
from tapewire.wire.pauses import pause

# Gives the log density and its gradient, which the next call may overwrite. NUTS counts a step to -inf as a divergence.
LogDensity: TypeAlias = Callable[[Array], tuple[float, Array]]

# Chains start this far from the request's start at most, relative to it. One that cannot tries nearer.
_SPREADS = 0.2 * 0.25 ** np.arange(12)
# It also does if the log density falls by more than its own size, and this for each unknown. A chain that starts up a
# cliff, as `exp(b * year)` has beside b = 0, may never come down.
_MOST_FALL = 100.0
# Threads that make shorter calls than this only wait for each other's hold on the GIL.
_LONG_CALL_S = 40e-6


class Density:
    """Its results depend on the point alone: never on the clock, the thread or earlier calls. So a seed repeats."""

    def __init__(self, host: Host, unknowns: Unknowns) -> None:
        self._host, self._unknowns = host, unknowns
        self.support = Support(unknowns.bounds)
        self._start = self.support.unconstrained(unknowns.start)
        self._traced = functools.cache(self._trace)
        self._tracing = threading.Lock()
        # `starts` finds it out. It changes no result.
        self.suits_threads = False
        self.facts: Facts = self._traced(Mode.UNMASKED).facts
        if not self._traced(Mode.UNMASKED).graph.parallel:  # so that it compiles while the sampler loads
            steady_plan_for(self._traced(Mode.UNMASKED).graph)

    def _trace(self, mode: Mode) -> ConcreteFunction:
        work = self._host.function.derived(Unconstrained, Asked(with_gradient, (self._unknowns.names,), mode=mode))
        return self._host.plan(work, [spec_of(self._start), spec_of(self.support.table)])

    def _plan(self, mode: Mode, check: Callable[[], None]) -> Plan:
        with self._tracing:
            concrete = self._traced(mode)
        routine: Routine | None = routine_for(concrete.bound) if concrete.graph.parallel else None
        while (routine := routine or steady_plan_for(concrete.graph).routine(TIME_SLICE_S)) is None:
            check()
        return Plan(self._host, concrete, routine, check)

    def for_one_thread(self, check: Callable[[], None], strictly: bool = False) -> LogDensity:
        """`check` may hold a call up, or end it. Unless `strictly`, a point where the function fails has no density."""
        plan, table = self._plan(Mode.UNMASKED, check), self.support.table
        masked = functools.cache(lambda: self._plan(Mode.MASKED, check))

        def log_density(z: Array) -> tuple[float, Array]:
            try:
                found, gradient = plan(z, table)
                if math.isnan(value := float(found)):
                    found, gradient = masked()(z, table)
                    value = -math.inf if math.isnan(found) else float(found)
            except InvalidArgumentError:
                if strictly:
                    raise
                return -math.inf, np.zeros_like(z)
            return value, gradient

        graph, point = self._traced(Mode.UNMASKED).graph, self._start.copy()
        if graph.parallel or (pinned := steady_plan_for(graph).pinned_to(plan.inputs(point, table))) is None:
            return log_density
        found, gradient = pinned.results[:2]

        def in_place(z: Array) -> tuple[float, Array]:
            check()
            point[:] = z
            if pinned.succeeds() and not math.isnan(value := found.item()):
                return value, gradient
            return log_density(z)

        return in_place

    def starts(self, count: int, random: np.random.Generator) -> list[Array]:
        """Points around the request's start, apart so that chains which never meet show it in `r_hat`."""
        if (at_start := self.for_one_thread(pause, strictly=True)(self._start)[0]) == -math.inf:
            raise BadStartError("the log density or its gradient is not finite at the start.")
        log_density = self.for_one_thread(pause)
        shortest_s, least = math.inf, at_start - abs(at_start) - _MOST_FALL * len(self._start)

        def timed(z: Array) -> tuple[float, Array]:
            nonlocal shortest_s
            began, found = time.perf_counter(), log_density(z)
            shortest_s = min(shortest_s, time.perf_counter() - began)
            return found

        points = [self._near_start(timed, least, random) for _ in range(count)]
        self.suits_threads = shortest_s > _LONG_CALL_S
        return points

    def _near_start(self, log_density: LogDensity, least: float, random: np.random.Generator) -> Array:
        """A point whose log density is `least` or more, or else the nearest that can be used."""
        sizes = np.where(self.support.sides, 1, np.minimum(self._unknowns.typical, 1))
        flat, usable = None, None
        for spread in _SPREADS:
            z: Array = self._start + spread * sizes * random.uniform(-1, 1, len(sizes))
            value, gradient = log_density(z)
            # nutpie takes its first scales from the gradient.
            if value > -math.inf and not (flat := gradient == FLAT).any():
                usable = z
                if value >= least:
                    break
        if usable is not None:
            return usable
        if flat is None:
            raise InvalidArgumentError(
                "the log density is finite at the start, but nowhere near it; give the support in 'lower' and 'upper'."
            )
        raise InvalidArgumentError(
            f"the log density is flat in {self._unknowns.layout.listed(flat)} around the start; give a prior that is "
            "not flat, or both bounds in 'lower' and 'upper'."
        )

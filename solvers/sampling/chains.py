"""Runs nutpie's chains on its own threads, which work only during the driver's turns."""

import contextlib
import ctypes
import importlib
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapewire.solvers.host import Host
from tapewire.solvers.sampling.density import Density, LogDensity
from tapewire.wire import commands
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import CancelledError, FailedPreconditionError, InternalError
from tapewire.wire.pauses import pause
from tapewire.wire.replies import Progress

MAX_TREE_DEPTH = 10
_TURN_S = 0.02
# What nutpie keeps of each draw, and the vectors of unknowns that each of its chains holds.
_BYTES_PER_DRAW, _VECTORS_PER_CHAIN = 600, 200
# Learning correlations costs more than it gains with more unknowns than this, and is unreliable in a shorter warmup.
_MOST_CORRELATED, _LEAST_WARMUP = 25, 150
# A direction is rescaled if its variance is this many times more, or less, than the unknowns' own scales imply.
_EIGENVALUE_CUTOFF = 2.0
# A chain has failed to adapt if a larger share of its draws diverge.
_MOST_DIVERGING = 0.25


class Trajectories(NamedTuple):
    # By chain, draw and unknown, on the whole real line.
    positions: Array
    # For each chain.
    divergences: Array
    # Draws whose trajectory was ended at `MAX_TREE_DEPTH`.
    cut_short: int

    @property
    def stuck(self) -> Array:
        """Which chains never moved."""
        return (self.positions == self.positions[:, :1]).all(axis=(1, 2)) & (self.positions.shape[1] > 1)  # type: ignore[no-any-return]


def load_libraries() -> None:
    """They take seconds to import, so only a sampler does."""
    warnings.filterwarnings("ignore", module="arviz")  # news of its next release, and guesses about shapes
    try:
        for name in ("nutpie", "arviz_stats.base"):
            importlib.import_module(name)
    except ImportError:
        raise FailedPreconditionError(
            "sample needs nutpie and arviz-stats; in Tapewire's folder on the server, run: pip install '.[sample]'"
        ) from None


def bytes_needed(request: commands.Sampling, size: int) -> int:
    """nutpie keeps the warmup too, in buffers that grow, and copies it all at the end."""
    per_draw = _BYTES_PER_DRAW + 3 * 8 * size
    return request.chains * ((request.warmup + request.draws) * per_draw + _VECTORS_PER_CHAIN * 8 * size)


def trajectories(host: Host, density: Density, request: commands.Sampling, seed: int) -> Trajectories:
    """A mass matrix with correlations takes several times fewer steps, but a steep start can leave it stuck for good.

    The diagonal one then starts over. That depends on the draws alone, so a seed still repeats.
    """
    if len(density.support.sides) <= _MOST_CORRELATED and request.warmup >= _LEAST_WARMUP:
        found = Chains(host, density, request, correlated=True).run(seed)
        if found.divergences.max() <= _MOST_DIVERGING * request.draws and not found.stuck.any():
            return found
        del found  # there is room for one run's draws
    return Chains(host, density, request, correlated=False).run(seed)


class _KeptThreads:
    """Python makes a new state for each call from a thread that it did not start, unless one is kept.

    That would cost twice as much as a small model's gradient.
    """

    def __init__(self) -> None:
        self.tokens: dict[int, int] = {}

    def keep(self) -> None:
        if (thread := threading.get_ident()) not in self.tokens:
            self.tokens[thread] = ctypes.pythonapi.PyGILState_Ensure()
            np.seterr(all="ignore")

    def release(self) -> None:
        if (token := self.tokens.pop(threading.get_ident(), None)) is not None:
            ctypes.pythonapi.PyGILState_Release(token)


class Chains:
    """One run. nutpie panics if a callback raises, so after a failure it gets made-up numbers until it is cancelled."""

    def __init__(self, host: Host, density: Density, request: commands.Sampling, correlated: bool) -> None:
        self._host, self._density, self._request, self._correlated = host, density, request, correlated
        self._length, self._done = request.warmup + request.draws, 0
        self._threads = _KeptThreads()
        self._turn = threading.Event()
        self._failure: Exception | None = None

    def run(self, seed: int) -> Trajectories:
        sampler, total = self._started(seed), self._request.chains * self._length
        try:
            while (trace := self._take_a_turn(sampler)) is None:
                self._host.report(Progress("sampling", self._done, total))
                pause()
        except BaseException:
            self._stop(sampler)
            raise
        diverged, cut_short = (trace.sample_stats[name].to_numpy() for name in ("diverging", "maxdepth_reached"))
        return Trajectories(trace.posterior["z"].to_numpy(), diverged.sum(axis=1), int(cut_short.sum()))

    def _started(self, seed: int) -> Any:
        import nutpie.compiled_pyfunc

        request = self._request
        # A chain chooses its start at random. With so many, few choose the same.
        starts = self._density.starts(8 * request.chains, np.random.default_rng(seed))
        model = nutpie.compiled_pyfunc.from_pyfunc(
            len(starts[0]),
            self._log_density,
            self._recorder,
            expanded_dtypes=[starts[0].dtype],
            expanded_shapes=[starts[0].shape],
            expanded_names=["z"],
            make_initial_point_fn=lambda choice: starts[choice % len(starts)],
        )
        options: dict[str, Any] = {"target_accept": request.target_accept, "maxdepth": MAX_TREE_DEPTH}
        if self._correlated:
            options |= {"low_rank_modified_mass_matrix": True, "mass_matrix_eigval_cutoff": _EIGENVALUE_CUTOFF}
        return nutpie.sample(
            model,
            draws=request.draws,
            tune=request.warmup,
            chains=request.chains,
            cores=min(request.chains, self._host.cores) if self._density.suits_threads else 1,
            seed=seed,
            save_warmup=False,
            progress_bar=False,
            blocking=False,
            **options,
        )

    def _take_a_turn(self, sampler: Any) -> Any:
        """nutpie's trace, once there is one."""
        self._turn.set()
        try:
            return sampler.wait(timeout=_TURN_S)
        except TimeoutError:
            return None
        except BaseException as error:  # a panic in Rust is no Exception, and would end the service
            raise InternalError(f"the sampler failed: {error}") from None
        finally:
            self._turn.clear()
            if self._failure is not None:
                raise self._failure

    def _stop(self, sampler: Any) -> None:
        self._failure = CancelledError("the sampler was stopped.")
        self._turn.set()
        deadline = time.monotonic() + 1
        while self._threads.tokens and time.monotonic() < deadline:
            time.sleep(0.001)
        with contextlib.suppress(BaseException):  # it tells of any failure again
            sampler.cancel()

    def _check(self) -> None:
        if self._failure is None and not self._turn.is_set():
            self._turn.wait()
        if self._failure is not None:
            raise CancelledError("the sampler was stopped.")

    def _log_density(self) -> LogDensity:
        log_density: LogDensity | None = None

        def on_a_chain(z: Array) -> tuple[float, Array]:
            nonlocal log_density
            try:
                if log_density is None:
                    self._threads.keep()
                    log_density = self._density.for_one_thread(self._check)
                return log_density(z)
            except Exception as error:
                self._failure = self._failure or error
                self._threads.release()
                return 0.0, np.ones_like(z)

        return on_a_chain

    def _recorder(self, *_: int) -> Callable[[Array], dict[str, Array]]:
        left = self._length

        def record(z: Array) -> dict[str, Array]:
            nonlocal left
            left -= 1
            self._done += 1
            if not left:
                self._threads.release()
            return {"z": z}

        return record

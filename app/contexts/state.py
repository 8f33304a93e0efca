"""A context's state: its engine, names, scopes and functions. Only its actor changes any of it."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from anyio.abc import TaskGroup

from tapewire.app.contexts.segments import RepeatedBatches
from tapewire.app.contexts.waits import Wait
from tapewire.app.settings import Settings
from tapewire.executor.compiler.routines import routine_for
from tapewire.executor.ops.random import KEY, RandomStream
from tapewire.executor.ops.record import DEVICE, BoundOp
from tapewire.executor.overhead import Cache
from tapewire.executor.runtime.buffers import Ledger, Pool
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.executor.runtime.engine import Engine, Lane, freed_bytes
from tapewire.executor.runtime.handles import Handle, ResourceVariable, new_key
from tapewire.executor.runtime.runner import Runner
from tapewire.frontends.definitions import definition_of
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.interpreter.interpreter import Interpreter
from tapewire.gradients.functions.interpreter.names import Names, Refused
from tapewire.gradients.functions.interpreter.replicas import ReplicaRules
from tapewire.gradients.functions.static import Ask, from_tensors
from tapewire.gradients.functions.table import FunctionTable
from tapewire.gradients.functions.tracing import STREAM, Capture, Traceable, value_of
from tapewire.gradients.transforms.batching.chunks import chunk_bytes_for
from tapewire.wire.commands import NewContext, check_id
from tapewire.wire.dtypes import Array
from tapewire.wire.limits import FIXED
from tapewire.wire.replies import ContextInfo, Device, DeviceList, ListedTensor, Stats, TensorList

_REMEMBERED_FORMULAS = 256


class Scope:
    """One caller's part of a context: its own names, tapes and lanes. It also sees the names of the root scope."""

    def __init__(self, context: "ContextState", parent: Names | None) -> None:
        self.lane = Lane(context.engine)
        names = Names(context.ledger, parent)
        self.interpreter = Interpreter(
            Dispatcher(self.lane), names, context, ReplicaRules(context.replicas), context.ledger
        )
        self.named_lanes: dict[str, Lane] = {}
        self.last_used = time.monotonic()
        self.requests = 0

    def lanes(self) -> list[Lane]:
        return [self.lane, *self.named_lanes.values()]

    def lane_named(self, name: str) -> Lane:
        """The empty name is the scope's own lane."""
        if not name:
            return self.lane
        if name not in self.named_lanes:
            if len(self.named_lanes) >= FIXED.max_lanes:
                self.forget_lanes(even_failed=True)
            self.named_lanes[check_id(name, "lane name")] = Lane(self.lane.engine)
        return self.named_lanes[name]

    def forget_lanes(self, even_failed: bool = False) -> None:
        """A lane with no work and no failure to report is the same as a new one."""
        lanes = self.named_lanes.items()
        busy = {name: lane for name, lane in lanes if not lane.idle}
        if even_failed and len(busy) > FIXED.max_lanes // 2:
            recent = list(busy)[-FIXED.max_lanes // 2 :]
            busy = {name: lane for name, lane in busy.items() if lane.pending} | {name: busy[name] for name in recent}
        self.named_lanes = busy

    def close(self) -> None:
        self.interpreter.close()
        for lane in self.lanes():
            lane.engine.cancel_unwanted(lane)


class ContextState:
    """All that one context holds: its memory, engine, functions and scopes.

    Its `Actor` is the only one to change it. It is also the `Environment` of its scopes' interpreters.
    """

    def __init__(
        self,
        name: str,
        options: NewContext,
        settings: Settings,
        pool: Pool,
        runner: Runner,
        tasks: TaskGroup,
        forwarding: bool = True,
    ) -> None:
        self.replicas = options.replicas or 0
        settings.require("max_replicas", self.replicas, "replicas")
        self.name = name
        self.options = options
        self.settings = settings
        self.tasks = tasks
        self.ledger = Ledger(pool, options.memory_limit_bytes or pool.limit)
        self.engine = Engine(self.ledger, runner, routine_for, options.on_error == "abort", forwarding)
        # On a cluster, the Dask address of the worker that holds it.
        self.worker: str | None = None
        # Whether the mailbox is waiting for a tensor whose value decides the shapes of a call.
        self.awaits_value = False
        self.chunk_bytes = chunk_bytes_for(min(self.ledger.limit, pool.limit))
        define = functools.partial(definition_of, replicas=self.replicas, chunk_bytes=self.chunk_bytes)
        self.functions = FunctionTable(self.ledger, define)
        # By a formula's text and the names of its inputs.
        self.formulas: Cache[tuple[str, ...], Definition] = Cache(_REMEMBERED_FORMULAS)
        self.drivers = runner.drivers
        # What stops each fit or sampler that is running, and the lane that asked for it.
        self.solves: dict[threading.Event, Lane | None] = {}
        self.repeated = RepeatedBatches()
        self.random = RandomStream()
        self.root = Scope(self, None)
        self.scopes: dict[str, Scope] = {}
        # For what belongs to the context whoever asked for it, and so no caller's `cancel` may reach.
        self.own_lane = Lane(self.engine)
        # For a context that is kept on disk: what a sync at this position of its batch must also wait for.
        self.after_sync: Callable[[int], Wait] | None = None

    def scope(self, name: str | None) -> Scope:
        if name is None:
            return self.root
        if name == "once":
            scope = Scope(self, self.root.interpreter.names)
            scope.lane.orphaned = True
            return scope
        if name not in self.scopes:
            self.settings.require("max_scopes", len(self.scopes) + 1, "scopes", 429)
            self.scopes[check_id(name, "scope name")] = Scope(self, self.root.interpreter.names)
        return self.scopes[name]

    def cancel(self, lane: Lane, everything: bool = False) -> None:
        self.engine.cancel(None if everything else lane)
        if lane is self.root.lane:
            self.engine.cancel_orphans()
        for stop, owner in self.solves.items():
            if everything or owner is lane:
                stop.set()

    def drop_scope(self, name: str) -> None:
        if name in self.scopes:
            self.scopes.pop(name).close()

    def expire_scopes(self, now: float) -> None:
        for name, scope in list(self.scopes.items()):
            if scope.requests or any(lane.pending for lane in scope.lanes()):
                scope.last_used = now
            elif now - scope.last_used > self.settings.scope_ttl_s:
                self.drop_scope(name)

    def describe(self) -> ContextInfo:
        scopes = [self.root, *self.scopes.values()]
        for scope in scopes:
            if any(tape.keeps_large for tape in scope.interpreter.tapes.by_id.values()):
                scope.interpreter.tapes.sweep()
        ledger, engine = self.ledger, self.engine
        tensors = sum(len(scope.interpreter.names.usable()) for scope in scopes)
        stats = Stats(
            tensors=tensors,
            bytes_live=ledger.live,
            bytes_peak=ledger.peak,
            ops=engine.kernels_run,
            pending=len(engine.scheduler.pending),
            forwarded=ledger.forwarded,
            pool_hits=ledger.pool_hits,
            allocations=ledger.allocations,
        )
        options = self.options
        return ContextInfo(
            self.name, options.mode, options.on_error, options.ttl_s, ledger.limit, stats, replicas=options.replicas
        )

    def devices(self) -> DeviceList:
        """A context without replicas has one device."""
        if self.engine.peers is not None:
            return DeviceList(self.engine.peers.devices())
        return DeviceList([Device(f"{DEVICE}:{k}", k, self.worker) for k in range(self.replicas or 1)])

    def list_tensors(self, scope: str | None, only: str | None) -> TensorList:
        """Those that this scope can see, or just the one with the id `only`."""
        visible = dict(self.root.interpreter.names.by_id)
        if scope in self.scopes:
            visible |= self.scopes[scope].interpreter.names.by_id
        return TensorList(
            [
                ListedTensor(
                    name,
                    x.spec.dtype_name,
                    x.spec.shape,
                    type(x) is ResourceVariable,
                    type(x) is ResourceVariable and x.trainable,
                    type(x) is ResourceVariable and x.mirrored,
                    x.spec.shard_shapes,
                )
                for name, x in sorted(visible.items())
                if not isinstance(x, Refused) and only in (None, name)
            ]
        )

    def close(self) -> None:
        self.engine.cancel()
        for stop in self.solves:
            stop.set()
        for name in list(self.scopes):
            self.drop_scope(name)
        self.functions.clear()
        self.formulas.forget()
        self.repeated.forget()
        self.root.close()

    def function(self, name: str) -> Definition:
        return self.functions.find(name)

    def local(self, capture: Capture) -> Capture:
        return ResourceVariable(STREAM.name, self.draw(), trainable=False) if capture is STREAM else capture

    def asking(self, function: Traceable, arguments: Sequence[Handle | None]) -> Ask:
        return lambda question: from_tensors([*arguments, *map(value_of, function.captures)])(question)

    def draw(self) -> Handle:
        return Handle(KEY, new_key(), self.random.next_key())

    def captured_keys(self) -> Iterable[int]:
        return (capture.key for function in self.functions.by_name.values() for capture in function.captures)

    def adopt(self, array: Array) -> Handle:
        return self.engine.adopt(array)

    def keep(self, identity: BoundOp, source: Handle) -> Handle:
        kept = self.own_lane.apply(identity, [source])[0]
        self.own_lane.take_failure(self.own_lane.close_epoch())
        return kept

    def require(self, what: str, nbytes: int, leaving: Sequence[Handle]) -> None:
        if not self.ledger.could_promise(nbytes):
            self.ledger.require(what, nbytes, freed_bytes(leaving))

"""Gradient tapes. The client follows which tensors reach which, so it knows a null without asking."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self, get_args

from tapewire.client.dispatch.builder import OPAQUE, CallerState, CommandBuilder, TapeLog
from tapewire.client.dispatch.session import Session
from tapewire.client.replicas import replicate
from tapewire.client.tensor import Tensor
from tapewire.client.trees import Structure, leaves_of, paired, rebuild
from tapewire.client.variable import Variable
from tapewire.executor.ops.connectivity import Entry, explain_null, upstream
from tapewire.executor.ops.notation import op, packed
from tapewire.executor.ops.parallel import not_replicated, require_readable
from tapewire.executor.ops.spec import Spec, derivative_spec
from tapewire.library.arrays.axes import moveaxis
from tapewire.wire import commands
from tapewire.wire.errors import FailedPreconditionError, InvalidArgumentError
from tapewire.wire.replies import NullReason

Unconnected = Literal["none", "zero"]
Mode = Literal["auto", "forward", "reverse"]


class Tape:
    """Records the ops of its `with` block, and of tasks started inside it. Made by `Context.tape`.

    Targets and sources are tensors, or tuples, lists and dicts of them. A derivative that does not exist is
    None, and `null_reasons` then says why; with `unconnected="zero"` it is zeros. A tape gives one derivative,
    unless it is `persistent`.
    """

    def __init__(
        self, session: Session, watched: Sequence[Any], persistent: bool, watches_variables: bool = True
    ) -> None:
        self.id = ""
        self.null_reasons: list[NullReason | None] = []
        self._session = session
        self._persistent = persistent
        self._log = TapeLog(watches_variables)
        self._builder: CommandBuilder | None = None
        self._spent = False
        self._outer: list[CallerState] = []
        # The tensors that it was made for: until it starts, and then without keeping them alive.
        self._watched = list(watched)
        self._first: list[weakref.ref[Tensor]] = []
        # Once it is spent, what it had recorded and watched.
        self._past: tuple[Sequence[Entry], Collection[int]] = (), ()

    def __enter__(self) -> Self:
        state = self._session.state.get()
        with self._session.lock:
            self._start()
            self._log.is_active = True
            self._outer.append(state)
            self._session.state.set(CallerState(state.builder, (*state.tapes, self._log)))
        return self

    def __exit__(self, *_: object) -> None:
        with self._session.lock:
            outer = self._outer.pop()
            self._log.is_active &= bool(self._outer)
            self._session.state.set(outer)
            outer.builder.state = None

    def __del__(self) -> None:
        self._log.is_active = False
        if self._builder is self._session.batch and not self._spent:
            self._session.batch.dropped.append(commands.DropTape(tape=self.id))

    def watch(self, *tensors: Any) -> None:
        """From now on it records the ops that use these tensors, so that they can be sources."""
        watched = self._tensors(tensors, "watch")[0]
        with self._session.lock:
            self._start().commands.append(commands.Watch(tape=self.id, ids=[x.id for x in watched]))
            self._note_watched(watched)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that it was told to watch, or has seen used, in the order in which they were made."""
        entries, keys = self._past if self._spent else (self._log.entries, self._log.sources)
        keys = set(keys)
        if self._log.watches_variables:
            keys.update(key for entry in entries if entry.outputs for key in entry.inputs if key < 0)
        found = (x for x in list(self._session.variables.values()) if x._key in keys)
        return tuple(sorted(found, key=lambda x: abs(x._key)))

    def reset(self) -> None:
        """Forgets all that it has recorded, and what `watch` added. It is then as `Context.tape` made it."""
        with self._session.lock:
            if self._builder is None:
                return
            if not self._spent:
                self._start().drop_tape(self.id)
            self._log.clear()
            self._builder, self._spent, self._past = None, False, ((), ())
            self._watched = [x for ref in self._first if (x := ref()) is not None]
            if self._outer:
                self._log.is_active = True
                self._start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a `with` block, whose ops this tape does not record."""
        state = self._session.state.get()
        with self._session.within(CallerState(state.builder, [x for x in state.tapes if x is not self._log])):
            yield

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected: Unconnected = "none"
    ) -> Any:
        """The gradient of the targets' sum, or of their sum weighted by `output_gradients`, for each source."""
        ys, targets = self._tensors(target, "targets")
        xs, structure = self._tensors(sources, "sources")
        seeds = [] if output_gradients is None else self._like(output_gradients, ys, targets, "output_gradients")
        found = self._derivative(commands.Gradient, ys, xs, [x._spec for x in xs], unconnected, seeds)
        return rebuild(structure, found)

    def jvp(self, target: Any, sources: Any, tangents: Any, unconnected: Unconnected = "none") -> Any:
        """Forward mode: how each target moves as the sources move along `tangents`."""
        ys, structure = self._tensors(target, "targets")
        xs, source_structure = self._tensors(sources, "sources")
        directions = self._like(tangents, xs, source_structure, "tangents")
        found = self._derivative(commands.Jvp, ys, xs, [y._spec for y in ys], unconnected, directions)
        return rebuild(structure, found)

    def hvp(self, target: Tensor, sources: Any, tangents: Any, unconnected: Unconnected = "none") -> Any:
        """The Hessian of a scalar times `tangents`, for each source."""
        y, (xs, structure) = self._one(target, "hvp", scalar=True), self._tensors(sources, "sources")
        directions = self._like(tangents, xs, structure, "tangents")
        found = self._derivative(commands.Hvp, [y], xs, [x._spec for x in xs], unconnected, directions)
        return rebuild(structure, found)

    def jacobian(self, target: Tensor, sources: Any, unconnected: Unconnected = "none", mode: Mode = "auto") -> Any:
        """A Jacobian for each source, with the target's shape followed by the source's.

        It takes the cheaper mode, unless `mode` is "forward" or "reverse".
        """
        if mode not in get_args(Mode):
            raise InvalidArgumentError(f"mode must be 'auto', 'forward' or 'reverse', but it is {mode!r}.")
        y, (xs, structure) = self._one(target, "jacobian", scalar=False), self._tensors(sources, "sources")
        require_readable("jacobian: the target or a source", *(x._spec for x in (y, *xs)))
        specs = [derivative_spec(y._spec, x._spec) for x in xs]
        return rebuild(structure, self._derivative(commands.Jacobian, [y], xs, specs, unconnected, mode=mode))

    def batch_jacobian(
        self, target: Tensor, source: Tensor, unconnected: Unconnected = "none", mode: Mode = "auto"
    ) -> Any:
        """For each row of a batch, the Jacobian of its target by its source: shaped [batch, *target's, *source's].

        No row of the target may depend on another row of the source. It then costs what one row's Jacobian does.
        """
        y = self._one(target, "batch_jacobian", scalar=False)
        if not isinstance(source, Tensor) or not y.ndim or y.shape[:1] != source.shape[:1]:
            found = f"{y._spec} and {getattr(source, '_spec', type(source).__name__)}"
            raise InvalidArgumentError(f"batch_jacobian needs two tensors with the same first axis, but got {found}.")
        with self:
            total = op("Sum", y, axis=0)
        rows = self.jacobian(total, source, unconnected, mode)
        return None if rows is None else moveaxis(rows, total.ndim, 0)

    def hessian(self, target: Tensor, sources: Any, unconnected: Unconnected = "none") -> Any:
        """The Hessian of a scalar. For several sources, `hessian[a][b]` has a's shape followed by b's."""
        y, (xs, structure) = self._one(target, "hessian", scalar=True), self._tensors(sources, "sources")
        require_readable("hessian: the target or a source", *(x._spec for x in (y, *xs)))
        specs = [derivative_spec(y._spec, a._spec, b._spec) for a in xs for b in xs]
        blocks = self._derivative(commands.Hessian, [y], xs, specs, unconnected)
        return rebuild(structure, (rebuild(structure, blocks) for _ in xs))

    def _start(self) -> CommandBuilder:
        if self._spent:
            raise FailedPreconditionError("the tape has given its gradient; use persistent=True to ask more than once.")
        watched = self._tensors(self._watched, "watch")[0]
        builder = self._session.builder()
        if self._builder is None:
            self._builder, self._watched = builder, []
            self.id = self._log.tape_id = builder.tape_ids.take()
            options = {"persistent": self._persistent, "watch_accessed_variables": self._log.watches_variables}
            builder.commands.append(commands.Tape(id=self.id, watch=[x.id for x in watched], **options))
            builder.tapes[self.id], builder.state = True, None
            self._first = list(map(weakref.ref, watched))
            self._note_watched(watched)
        elif self._builder is not builder:
            raise InvalidArgumentError("a tape cannot cross the edge of a traced function; make it where it is used.")
        return builder

    def _note_watched(self, tensors: Sequence[Tensor]) -> None:
        if tensors:
            self._log.watch(tensors)
            self._session.watching.add(self._log)

    def _tensors(self, tree: Any, what: str) -> tuple[list[Tensor], Structure]:
        leaves, structure = leaves_of(tree)
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                raise InvalidArgumentError(f"{what} must be tensors, but one is a {type(leaf).__name__}.")
        return [self._session.operand(leaf) for leaf in leaves], structure

    def _one(self, target: Any, what: str, scalar: bool) -> Tensor:
        if not isinstance(target, Tensor) or (scalar and target.shape):
            raise InvalidArgumentError(
                f"{what} needs one {'scalar ' * scalar}tensor as its target, but got {target!r}."
            )
        return self._tensors(target, what)[0][0]

    def _like(self, given: Any, likes: Sequence[Tensor], structure: Structure, what: str) -> list[Tensor]:
        """A tensor in the shape of each of `likes`."""
        values = [packed(given)] if structure is None else paired(structure, given, what)
        tensors = []
        for i, (value, like) in enumerate(zip(values, likes, strict=True)):
            if not isinstance(value, Tensor):
                value = self._session.as_tensor(value, like.dtype if like._spec.is_float else None)
                value = replicate(value) if like._spec.shards else value
            if like._spec.shards and not value._spec.shards:
                raise not_replicated(f"{what}[{i}]")
            if value._spec.shard_shapes != like._spec.shard_shapes:
                raise InvalidArgumentError(f"{what}[{i}] is {value._spec}, but must be shaped as {like._spec}.")
            if value.shape != like.shape:
                raise InvalidArgumentError(f"{what}[{i}] has shape {value.shape}, but must have {like.shape}.")
            tensors.append(self._session.operand(value))
        return tensors

    def _nulls(self, kind: type, targets: list[Tensor], sources: list[Tensor]) -> list[NullReason | None]:
        entries = self._log.entries

        def reasons(ys: list[Tensor]) -> list[NullReason | None]:
            reached, keys = upstream(entries, [y._key for y in ys if y._spec.is_float]), [y._key for y in ys]
            return [
                None
                if x._key in reached and x._spec.is_float
                else explain_null(entries, keys, x._key, x._spec, self._log.watches(x._key))
                for x in sources
            ]

        if kind is commands.Jvp:
            rows = [reasons([y]) for y in targets]
            return [row[0] if row and all(row) else None for row in rows]
        found = reasons(targets)
        return [a or b for a in found for b in found] if kind is commands.Hessian else found

    def _derivative(
        self,
        kind: type[commands.Derivative],
        targets: list[Tensor],
        sources: list[Tensor],
        specs: list[Spec],
        unconnected: Unconnected,
        directions: Sequence[Tensor] = (),
        **fields: Any,
    ) -> Iterator[Tensor | None]:
        """Writes the command, and gives a result for each of `specs`. `directions` are its seeds or its tangents."""
        if unconnected not in ("none", "zero"):
            raise InvalidArgumentError(f"unconnected must be 'none' or 'zero', but it is {unconnected!r}.")
        session, watched = self._session, self._log.sources
        # A source that was written to is meant as it was when it was watched.
        sources = [x if (first := watched.get(x._key)) is None else first for x in sources]
        if self._log.passes_through_numpy(targets, sources):
            raise FailedPreconditionError(
                "the derivative would be wrong: a recorded tensor was turned into a NumPy array, and the target "
                "depends on an array that xp.asarray then took back, as when a library computes a part in NumPy. Use a "
                "function that stays on tensors, or tw.custom_gradient; or if a constant is meant, tw.stop_gradient."
            )
        with session.lock:
            self._start()
            builder = session.builder()
            results = [Tensor(session, builder, builder.take_id(), result) for result in specs]
            ids: dict[str, Any] = {
                "targets": [y.id for y in targets],
                "sources": [x.id for x in sources],
                "outputs": [g.id for g in results],
            }
            if directions or kind in (commands.Jvp, commands.Hvp):
                ids["output_gradients" if kind is commands.Gradient else "tangents"] = [x.id for x in directions]
            # Inside its own block a persistent tape records this work too, as it does any other.
            record = self._persistent and self._log in builder.active
            builder.commands.append(kind(tape=self.id, unconnected="zero", record=record, **ids, **fields))
            self.null_reasons = self._nulls(kind, targets, sources) if unconnected == "none" else [None] * len(specs)
            for outer in builder.active:
                if record or outer is not self._log:
                    used = {key for entry in self._log.entries for key in (*entry.inputs, *entry.outputs)}
                    used.update(x._key for x in directions)
                    outer.note(OPAQUE, [key for key in used if outer.watches(key)], [g._key for g in results])
            if not self._persistent:
                self._log.is_active = False
                self._spent, self._past = True, (self._log.entries, list(watched))
                self._log.clear()
                builder.drop_tape(self.id)
            session.flush_if_full()
        return iter([None if why else result for result, why in zip(results, self.null_reasons, strict=True)])

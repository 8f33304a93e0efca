"""Puts what a file held into a context, all or nothing. Every check comes before the first change."""

from collections import Counter

import numpy as np

from tapewire.app.contexts.state import ContextState
from tapewire.app.storage.manifest import FunctionRecord, TensorRecord
from tapewire.app.storage.reading import Contents
from tapewire.app.storage.unnamed import without_stale_ids
from tapewire.executor.ops.parallel import ReplicasError
from tapewire.executor.ops.spec import Spec, parallel, spec
from tapewire.executor.runtime.engine import freed_bytes
from tapewire.executor.runtime.handles import Handle, ResourceVariable, new_key
from tapewire.frontends.definitions import definition_of
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.gradients.functions.interpreter.running import tensor_infos
from tapewire.gradients.functions.tracing import Capture
from tapewire.wire import commands
from tapewire.wire.automatic_ids import is_scratch
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import BY_CODE, AlreadyExistsError, InternalError, InvalidArgumentError, TapewireError, shown
from tapewire.wire.pauses import paced
from tapewire.wire.replies import Loaded


def load(contents: Contents, context: ContextState, scope_name: str | None = None, assign: bool = True) -> Loaded:
    """Runs in the actor. Without `assign`, the id of an existing variable is refused."""
    scope = context.scope(scope_name)
    try:
        return _Load(without_stale_ids(contents, context), context, scope.interpreter.names, assign).run()
    finally:
        if scope_name == "once":
            scope.close()


class _Load:
    """One load. It holds the new values until `_commit` binds them, and drops them if a check fails first."""

    def __init__(self, contents: Contents, context: ContextState, names: Names, assign: bool) -> None:
        self._contents = contents
        self._records = contents.manifest.tensors
        self._context = context
        self._names = names
        self._root = context.root.interpreter.names
        self._assign = assign
        # By key: each tensor's value, the existing variable that takes it, and what functions capture.
        self._values: dict[str, Handle] = {}
        self._targets: dict[str, ResourceVariable] = {}
        self._captures: dict[str, Capture] = {}
        self._captured_keys = set(context.captured_keys())
        # What functions call each key, which is how messages name a variable that has no id.
        self._called = {key: name for f in contents.manifest.functions for name, key in f.captures.items()}

    def run(self) -> Loaded:
        self._check_tensors()
        try:
            for key, record in paced(self._records.items()):
                self._adopt(key, record)
            functions = self._define_functions()
            self._commit(functions)
        finally:
            for value in self._values.values():
                value.drop()
        named = {record.id: self._values[key] for key, record in paced(self._records.items()) if record.id is not None}
        tensors = tensor_infos(list(named), list(named.values()))
        variables = [name for name, held in self._root.by_id.items() if isinstance(held, ResourceVariable)]
        unreached = [name for name in variables if self._assign and name not in named and not is_scratch(name)]
        return Loaded(tensors, [function.name for function in functions], self._contents.renamed, unreached)

    def _check_tensors(self) -> None:
        ids = Counter(commands.check_id(record.id) for record in paced(self._records.values()) if record.id is not None)
        for name, count in ids.most_common(1):
            if count > 1:
                raise InvalidArgumentError(f"{count} tensors in the file would get the id {name!r}; rename them.")
        leaving: list[Handle] = []
        for key, record in paced(self._records.items()):
            stored = self._spec(key, record)
            if record.id is None:
                continue
            variable = self._root.by_id.get(record.id)
            if not isinstance(variable, ResourceVariable):
                leaving += (self._root if record.variable else self._names).held_by([record.id])
            elif not self._assign:
                raise AlreadyExistsError(f"{record.id!r} is a variable; release it first, or choose another id.")
            elif variable.spec is not stored:
                raise InvalidArgumentError(
                    f"the variable {record.id!r} is {variable.spec}, but the file holds {stored} for it; "
                    "release the variable first to replace it."
                )
            else:
                self._targets[key] = variable
                leaving.append(variable.value)
        leaving += self._captures_leaving()
        needed = sum(array.nbytes for array in self._contents.arrays.values())
        self._context.ledger.require("the file", needed, freed_bytes(leaving))

    def _spec(self, key: str, record: TensorRecord) -> Spec:
        dtype, replicas = DTYPES[record.dtype], self._context.replicas
        if record.shards is None:
            return spec(dtype, record.shape)
        if len(record.shards) != replicas or not replicas:
            raise ReplicasError(
                f"the file's tensor {shown(key)} is parallel over {len(record.shards)} replicas, but the context has "
                f"{replicas or 'none'}; create one with that number of 'replicas'."
            )
        found = parallel([spec(dtype, shape) for shape in record.shards])
        if found.stored_shape != record.shape:
            raise InvalidArgumentError(f"the shards of the file's tensor {shown(key)} do not add up to its size.")
        return found

    def _captures_leaving(self) -> list[Handle]:
        """What the functions that are about to be replaced hold."""
        known = self._context.functions.by_name
        pairs = zip(self._contents.manifest.functions, self._contents.sources, strict=True)
        replaced = [known[name] for name in {source.name for record, source in pairs if record.named} & known.keys()]
        return [c for old in replaced for c in old.captures if isinstance(c, Handle) and c.buffer is not None]

    def _adopt(self, key: str, record: TensorRecord) -> None:
        if record.failure is None:
            array, stored = self._contents.arrays[key], self._spec(key, record)
            value = self._unchanged(key, record) or self._context.engine.adopt(array, stored)
        else:
            error = BY_CODE.get(record.failure.code, InternalError)(record.failure.detail)
            value = Handle(self._spec(key, record), new_key(), error=error)
        value.hold()
        self._values[key] = value
        if not record.variable:
            # A variable gives its own key to the value it takes, and a captured constant must not follow that.
            shared = key in self._targets
            twin = Handle(value.spec, new_key(), value.array, value.buffer, error=value.error)
            self._captures[key] = twin if shared else value
        else:
            name, mirrored = record.id or self._called.get(key, key), record.mirrored and bool(self._context.replicas)
            self._captures[key] = self._targets.get(key) or ResourceVariable(name, value, record.trainable, mirrored)

    def _unchanged(self, key: str, record: TensorRecord) -> Handle | None:
        """A tensor that functions hold stays if the file has just the same, so their gradients still reach its id."""
        held, array = self._names.by_id.get(record.id or ""), self._contents.arrays[key]
        if record.variable or not isinstance(held, Handle) or held.key not in self._captured_keys:
            return None
        if held.array is None or held.spec is not self._spec(key, record):
            return None
        bits = f"u{array.itemsize}"
        return held if np.array_equal(np.asarray(held.array).view(bits), array.view(bits)) else None

    def _define_functions(self) -> list[Definition]:
        """Those that get a name."""
        records, settings = self._contents.manifest.functions, self._context.settings
        names = {source.name for record, source in zip(records, self._contents.sources, strict=True) if record.named}
        settings.require("max_functions", len(names | self._context.functions.by_name.keys()), "functions")
        defined: list[Definition] = []
        for record, source in zip(records, self._contents.sources, strict=True):
            try:
                commands.check_id(source.name, "function name")
                settings.require("max_formula_length", len(source.expr or ""), "characters in a formula")
                settings.require("max_batch_commands", len(source.body or ()), "commands in a body")
                defined.append(self._define(record, source, defined))
            except TapewireError as error:
                raise error.within(f"the file's function {shown(source.name)}") from None
        return [definition for definition, record in zip(defined, records, strict=True) if record.named]

    def _define(self, record: FunctionRecord, source: commands.Function, earlier: list[Definition]) -> Definition:
        def find(name: str) -> Capture:
            if name not in record.captures or record.captures[name] not in self._captures:
                raise InvalidArgumentError(f"it uses {shown(name)}, which the file does not hold.")
            return self._captures[record.captures[name]]

        if any(at >= len(earlier) or earlier[at].name != name for name, at in record.callees.items()):
            raise InvalidArgumentError("it calls a function that the file does not hold.")
        callees = {name: earlier[at] for name, at in record.callees.items()}
        definition = definition_of(source, find, callees, self._context.replicas, self._context.chunk_bytes)
        definition.check_early()
        return definition

    def _commit(self, functions: list[Definition]) -> None:
        for key, record in paced(self._records.items()):
            if record.id is None:
                continue
            owner = self._root if record.variable or key in self._targets else self._names
            if owner is not self._names and record.id in self._names.by_id:
                self._names.release([record.id])
            if key in self._targets:
                self._targets[key].advance(self._values[key])
            else:
                owner.bind(record.id, self._captures[key])
        for function in functions:
            self._context.functions.add(function)
        if (random := self._contents.manifest.random) is not None:
            self._context.random.seed, self._context.random.position = random.seed, random.position

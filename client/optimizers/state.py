"""An optimiser's state. That of a named variable is named after it, so that a checkpoint finds it again."""

import hashlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from tapewire.client.dispatch.current import session_of
from tapewire.client.tensor import Tensor
from tapewire.client.variable import Variable
from tapewire.wire import commands

# It leaves room in an id for the name of each part of the state.
_LONGEST_NAME = 100


class InitialValue(NamedTuple):
    value: Tensor
    mirrored: bool


class OptimizerState:
    """One optimiser's state variables for one variable: `w.adam.m`, `w.adam.v` and so on.

    A second optimiser of the kind, while the first is alive, has `w.adam2.m`. With `resume`, a state that the
    context already holds is taken over, unless this connection has used it before.
    """

    def __init__(self, variable: Variable, optimizer: str, initial: Mapping[str, InitialValue], resume: bool) -> None:
        self._session = session = session_of([variable])
        self._base = f"{_shortened(variable.id)}.{optimizer}"
        self._names_are_final = variable._owned
        if variable._owned:
            self._variables = {
                part: session.variable_from(x.value, None, False, x.mirrored) for part, x in initial.items()
            }
        else:
            self._claim(self._free_stem(), initial, resume)

    def __getitem__(self, part: str) -> Variable:
        return self._variables[part]

    def finalize_names(self) -> None:
        """Before the state is first used, stored or loaded, moves it to the names of an optimiser that has gone.

        In `opt = tw.Adam(...)`, the old `opt` is still alive while the new one is made.
        """
        # A deep copy is not among the session's, and has no names.
        if self._names_are_final or self._session.optimizer_states.get(self._stem) is not self:
            return
        self._names_are_final, session, old = True, self._session, self._variables
        with session.untraced(), session.lock:
            del session.optimizer_states[self._stem]
            stem = self._free_stem()
            if stem == self._stem:
                session.optimizer_states[stem] = self
            else:
                self._claim(stem, {part: InitialValue(x, x.mirrored) for part, x in old.items()}, resume=False)
                session.builder().commands.append(commands.Release(ids=[x.id for x in old.values()]))

    def _free_stem(self) -> str:
        stems = itertools.chain([self._base], (f"{self._base}{n}" for n in itertools.count(2)))
        return next(stem for stem in stems if stem not in self._session.optimizer_states)

    def _claim(self, stem: str, initial: Mapping[str, InitialValue], resume: bool) -> None:
        session = self._session
        self._stem, self._variables = stem, {}
        for part, (value, mirrored) in initial.items():
            self._variables[part] = session.variable_from(value, f"{stem}.{part}", False, mirrored, reuse=True)
            if not resume or stem in session.optimizer_stems_used:
                self._variables[part].assign(value)
        session.optimizer_states[stem] = self
        session.optimizer_stems_used.add(stem)


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 17]}.{hashlib.sha256(name.encode()).hexdigest()[:16]}"

"""The stages that a `/grad` request with `sparse` begins with."""

import functools
from collections.abc import Sequence

from tapewire.app.contexts.invocation import Invocation, Stages
from tapewire.executor.ops.spec import Spec
from tapewire.gradients.functions.definition import Definition
from tapewire.gradients.functions.evaluation import Wanted
from tapewire.gradients.functions.sparse import Differentiated, Layout, fingerprint


def layout_for(run: Invocation, function: Definition, wanted: Wanted, point: Sequence[Spec]) -> Stages[Layout]:
    """One that is remembered for these shapes and this index data, or else a new one. It holds for all `points`."""
    differentiated = function.derived(Differentiated, wanted._replace(stacked=()))
    shared = [None if i in wanted.stacked else x for i, x in enumerate(run.arguments)]
    traced = yield from run.specialised(differentiated, shared, point)
    positions = [i for i in differentiated.index_data(traced.graph, traced.facts) if i not in wanted.stacked]
    data = dict(zip(positions, (yield from run.inputs_at(positions)), strict=True))
    key = traced.facts.serial, fingerprint(traced.graph, data)
    if (layout := differentiated.layouts.get(key)) is None:
        work = functools.partial(traced.facts.layout, traced.graph, data, run.lane.engine.ledger.room())
        layout = differentiated.layouts.add(key, (yield from run.on_thread(work)))
    return layout

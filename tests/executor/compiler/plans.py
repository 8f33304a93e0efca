"""Ways to trace a graph, and to run its plain and its native plan."""

import numpy as np

import tapewire.gradients.rules  # noqa: F401
from tapewire.executor.compiler.native.compilation import compiled
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.buffers import aligned_bytes
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.kernels import Budget, finish
from tapewire.gradients.backward import backward, ones
from tapewire.gradients.tape import GradientTape


def traced(function, *examples):
    """The graph of a function of terms, for arguments like these arrays or terms."""
    tracer = Tracer()
    dispatcher = Dispatcher(tracer)
    specs = [x.handle.spec if isinstance(x, Term) else spec_of(x) for x in examples]
    results = function(*(Term(dispatcher, tracer.placeholder(spec)) for spec in specs))
    return tracer.graph([x.handle for x in ([results] if isinstance(results, Term) else results)])


def with_gradients(function, count=1):
    """Gives a scalar function's value, then its gradients for the first `count` arguments."""

    def both(*terms):
        plain, tape = terms[0].dispatcher, GradientTape()
        for x in terms[:count]:
            tape.watch(x.handle)
        recording = Dispatcher(plain.backend, [*plain.recorders, tape])
        value = function(*(Term(recording, x.handle) for x in terms)).handle
        seeds = [(value.key, ones(plain, value))]
        found = backward(plain, tape.entries, seeds, [x.handle.key for x in terms[:count]])
        gradients = [g or plain.full(x.handle.spec, 0) for g, x in zip(found, terms, strict=False)]
        return [Term(plain, handle) for handle in (value, *gradients)]

    return both


def applied(bound, *terms):
    dispatcher = terms[0].dispatcher
    return [Term(dispatcher, handle) for handle in dispatcher.apply(bound, [x.handle for x in terms])]


def native(graph, host=None):
    return compiled(plan_for(graph), host=host)


def dirty(nbytes):
    block = aligned_bytes(nbytes)
    block[:] = 0xA5
    return block


def started(plan, inputs, threads=2, outs=None):
    """As the engine starts it: large results have their memory beforehand, and none of it is clean."""
    specs = plan.graph.output_specs
    fresh = [dirty(x.nbytes).view(x.dtype).reshape(x.shape) if x.large else None for x in specs]
    outs = [(outs or {}).get(k, out) for k, out in enumerate(fresh)]
    return plan.run(inputs, outs, dirty(plan.scratch), Budget(threads, 1 << 32))


def run(plan, inputs, threads=2, outs=None):
    with np.errstate(all="ignore"):
        return [np.asarray(x) for x in finish(started(plan, inputs, threads, outs))]

"""Compiles a plain plan, and judges whether the result is the better one."""

import functools
from collections.abc import Callable

from tapewire.executor.compiler.native.host import TargetCpu, this_host
from tapewire.executor.compiler.native.llvm.jit import NoRoomError
from tapewire.executor.compiler.native.nests.instructions import Launch, NativeProgram
from tapewire.executor.compiler.native.nests.nest import Nest
from tapewire.executor.compiler.native.pacing import NotCompiledError
from tapewire.executor.compiler.native.routine import NativePlan
from tapewire.executor.compiler.native.translation import Translator
from tapewire.executor.compiler.passes.loops.in_place import has_partial_writes
from tapewire.executor.compiler.plans.loops import LoopBody, composite
from tapewire.executor.compiler.plans.plan import Plan
from tapewire.executor.ir.graph import Graph
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.runtime.kernels import Routine

MAX_STEPS = 100_000
_ALLOWANCE_BYTES = 1 << 20
# The most formulas in one loop, tried in this order. None is the translator's own choice.
_FUSION_LIMITS = (None, 64, 8)
# Beyond this the caches thrash, and LLVM's time for the loop soars.
_MAX_STREAMS = 80


def compiled(
    plain: Plan,
    only_if_faster: bool = False,
    host: TargetCpu | None = None,
    exact: Callable[[], Routine] | None = None,
    draft: bool = False,
) -> NativePlan:
    """With `exact`, the code hopes that no mask matters, and asks that for a routine to run whenever one might.

    A `draft` is ready sooner, and its caller should then have it `finish_compiling`.
    """
    host, graph = host or this_host(), plain.graph
    if graph.size > MAX_STEPS:
        raise NotCompiledError("the graph is too long")

    @functools.cache
    def body_for(inner: Graph) -> LoopBody:
        plan = plain.planner.plan_for(inner)
        try:
            native = compiled(plan, only_if_faster, host)
        except NoRoomError:
            raise
        except NotCompiledError:
            return plan
        # Native code keeps its inputs until its last check is passed, which may cost a copy in each iteration.
        copies = not set(plan.loop_overwrites) <= set(native.loop_overwrites) and has_partial_writes(plan.graph)
        return plan if copies else native

    def routine_of(bound: BoundOp) -> Routine:
        return composite(bound, body_for)

    # Long loops are best, unless they keep too many operands alive or stream through too many at once.
    has_room = True
    for limit in _FUSION_LIMITS:
        program = Translator(host, routine_of, limit, exact is not None, has_room).translate(graph)
        if (fits := _fits(program, plain)) and _most_streams(program) <= _MAX_STREAMS:
            break
        has_room &= fits
    else:
        raise NotCompiledError("its loops would need too much memory, or too many operands")
    if only_if_faster and not program.wholly_native and program.cost > plain.cost:
        raise NotCompiledError("too few of its ops have native code")
    return NativePlan(plain, program, host, exact, draft)


def _fits(program: NativeProgram, plain: Plan) -> bool:
    """The plain plan's scratch leaves out its small values, and what NumPy allocates within a kernel."""
    specs = [spec for step in plain.graph.steps for spec in step.bound.inputs + step.bound.outputs]
    unplanned = 4 * max((spec.nbytes for spec in specs), default=0) + sum(x.nbytes for x in specs if not x.large)
    return program.frame_bytes <= 2 * plain.scratch + unplanned + _ALLOWANCE_BYTES


def _most_streams(program: NativeProgram) -> int:
    """How many tensors the widest loop reads and writes."""
    kernels = (step.kernel for step in program.walk() if isinstance(step, Launch))
    return max((kernel.pointers for kernel in kernels if isinstance(kernel, Nest) and kernel.vectors > 1), default=0)

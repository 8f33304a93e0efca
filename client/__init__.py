"""Tapewire's Python client. What this module exports is its whole public interface.

import tapewire.client as tw

async with tw.connect(url) as ctx:
    x = ctx.tensor([1.0, 2.0])
    with ctx.tape(x) as tape:
        y = tw.sum(tw.tanh(x) ** 2)
    print(await tape.gradient(y, x))

`connection` opens a `Context`. An op on a `Tensor` goes to `dispatch/`, which checks it and buffers its command, and
a read has `transport/` deliver the buffer. A tensor's methods are in `notation/`. `tape`, `tracing/`, `transforms/`,
`optimizers/`, `estimation/` and `array_api/` build on those. Of the service, the client imports only the op table, the
library, the formula language and `wire/`, unless it embeds one.
"""

from tapewire.client import functions, ops
from tapewire.client.connection import BlockingContext, connect, connect_blocking
from tapewire.client.context import Context
from tapewire.client.dropout import dropout
from tapewire.client.estimation.results import Estimates, Posterior
from tapewire.client.functions import *  # noqa: F403
from tapewire.client.functions import complex as complex
from tapewire.client.functions import float as float
from tapewire.client.functions import int as int
from tapewire.client.optimizers import schedules
from tapewire.client.optimizers.algorithms import SGD, Adam, AdamW, Momentum
from tapewire.client.optimizers.clipping import clip_by_global_norm, global_norm
from tapewire.client.replicas import all_reduce, replicate, shards
from tapewire.client.tape import Tape
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.control_flow import cond, scan, while_loop
from tapewire.client.tracing.custom_gradients import custom_gradient
from tapewire.client.tracing.function import Function
from tapewire.client.tracing.onnx import OnnxFunction
from tapewire.client.tracing.solvers import integrate, minimize, ode, root
from tapewire.client.transforms.batching import vmap
from tapewire.client.transforms.checkpoints import checkpoint
from tapewire.client.transforms.custom_tangents import custom_jvp
from tapewire.client.transforms.derivatives import grad, hessian, jacfwd, jacrev, jvp, value_and_grad, vjp
from tapewire.client.transport.retries import NetworkError
from tapewire.client.variable import Variable
from tapewire.wire.errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    TapewireError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from tapewire.wire.replies import Progress

__all__ = [
    "SGD", "AbortedError", "Adam", "AdamW", "AlreadyExistsError", "BlockingContext", "CancelledError", "Context",
    "DataLossError", "DeadlineExceededError", "Estimates", "FailedPreconditionError", "Function", "InternalError",
    "InvalidArgumentError", "Momentum", "NetworkError", "NotFoundError", "OnnxFunction", "PermissionDeniedError",
    "Posterior", "Progress", "ResourceExhaustedError", "Tape", "TapewireError", "Tensor", "UnauthenticatedError",
    "UnavailableError", "UnimplementedError", "Variable", "all_reduce", "checkpoint", "clip_by_global_norm", "cond",
    "connect", "connect_blocking", "custom_gradient", "custom_jvp", "dropout", "global_norm", "grad", "hessian",
    "integrate", "jacfwd", "jacrev", "jvp", "minimize", "ode", "ops", "replicate", "root", "scan", "schedules",
    "shards", "value_and_grad", "vjp", "vmap", "while_loop",
]  # fmt: skip
__all__ += functions.__all__

"""The op table. Importing a family adds its records to `record.OPS`."""

from tapewire.executor.ops import (  # noqa: F401
    arrays,
    broadcasting,
    control,
    indexing,
    matmul,
    networks,
    random,
    reductions,
    unary,
    variables,
    views,
)

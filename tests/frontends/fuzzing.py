"""What the fuzz tests of formulas share."""

import msgspec

from tapewire.app.contexts.execution import CommandBatch
from tapewire.wire.commands import FormulaGrad


async def has_a_value(service, expr, inputs, **batch):
    """Any other outcome must be a clean refusal."""
    command = FormulaGrad(expr=expr, inputs=inputs, wrt=["x", "s"])
    execution = await service.tenant().formulas.ask(CommandBatch([command], **batch))
    execution.close()
    if execution.error is not None:
        assert execution.error.status < 500, (expr, execution.error)
        assert len(msgspec.json.encode(execution.error.problem())) < 4096
    return execution.error is None

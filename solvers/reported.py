"""The statements of a formula that a request wants answered as if they were unknowns."""

from collections.abc import Sequence

import numpy as np

from tapewire.solvers.host import Host
from tapewire.solvers.objective import Asked, Objective, with_jacobian, with_value
from tapewire.solvers.unknowns import Layout, Unknowns
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, shown


class Reported:
    """The statements are traced at once, so that a mistake is not found last."""

    def __init__(self, host: Host, names: Sequence[str], groups: Sequence[Unknowns], with_errors: bool) -> None:
        names = tuple(dict.fromkeys(names))
        if taken := [name for name in names if any(name in group.names for group in groups)]:
            raise InvalidArgumentError(f"'report' names {shown(taken[0])}, which is an unknown, and answered anyway.")
        asked = Asked(with_jacobian if with_errors else with_value, tuple(x.names for x in groups), names)
        self._objective = Objective(host, asked, *(x.start for x in groups)) if names else None
        self.layout = self._objective.facts.layout if self._objective else Layout({})
        size = groups[0].layout.size + self.layout.size
        host.reserve(f"the covariance of {size} estimates", 32 * size * size * with_errors)

    def at(self, *vectors: Array) -> list[Array]:
        """Their values, end to end; and with errors, their Jacobian for each vector."""
        if self._objective is None:
            return [np.zeros(0), *(np.zeros((0, len(x))) for x in vectors)]
        return self._objective.strictly(*vectors)

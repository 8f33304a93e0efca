"""Every function that a formula can call, as callers see it."""

import functools

from tapewire.frontends.formula.lowering.builtins import BUILTINS, HIGHER_ORDER, as_called
from tapewire.library.functions import descriptions
from tapewire.library.registry import described
from tapewire.wire.replies import Library


@functools.cache
def list_library() -> Library:
    """The route, the reference page and the web page's list all come from this."""
    own = [
        described(name, as_called(name), f.__doc__, "Transforms and solvers" if name in HIGHER_ORDER else "Loops")
        for name, f in BUILTINS.items()
    ]
    return Library(descriptions() + own)

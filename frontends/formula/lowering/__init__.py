"""Gives a formula's tree its meaning, by issuing ops to a host. Loops and branches are traced once, and not unrolled.

    host.py          where the ops go: a trace on the service, or the client
    values.py        what a name can hold beside a tensor; state.py has the names, and what the other files share
    evaluation.py    expressions, simple statements and calls; signatures.py matches their arguments
    arithmetic.py    operators and the library's functions; indexing.py reads and writes parts of tensors
    selections.py    parts whose length changes from turn to turn, such as `y[:i]`
    builtins.py      len, range and their kin, the transforms and the solvers
    forms.py         how values cross the edge of a branch or a loop, as flat lists of tensors
    branches.py, loops.py, comprehensions.py, iteration.py   control flow, and the items that it runs over

It may import the library, but not `gradients`.
"""

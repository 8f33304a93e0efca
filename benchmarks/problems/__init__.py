"""Problems of differentiation, each written once for Tapewire and JAX alike.

A problem takes a `library`, which its contender makes, and a size. It returns the function to trace and time,
followed by the arrays to call it with. `gradbench` follows the public benchmark of that name, and `statistics` has the
shapes that fitting brings. The other modules have models that Tapewire is given as formulas.
"""

from benchmarks.problems import gradbench, statistics


def find(name):
    return getattr(gradbench, name, None) or getattr(statistics, name)

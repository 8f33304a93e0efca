"""Drivers of a compiled objective: least squares, minimisation, Laplace's approximation and sampling.

A driver is a plain function that runs on a thread of its own, and calls its plans there directly.

    host.py         what a driver needs from the service
    objective.py    the graphs of a function of a flat vector, and how they are called
    unknowns.py     names, shapes and bounds of that vector
    fitting/        `fit` and `minimize`, from the search to the estimates' errors

SciPy is loaded on first use. It may import `frontends` and all under it, and knows nothing of HTTP or the event loop.
"""

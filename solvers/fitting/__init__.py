"""`fit` and `minimize`. SciPy searches; whether it has converged, and what the data can tell, is judged here.

requests.py       from a request to its answer
least_squares.py  the search for `fit`
descent.py        the search for `minimize`, over an exact objective or Laplace's
laplace.py        random effects integrated out; elimination.py factors their sparse Hessian
estimates.py      errors, covariances and warnings, from the curvature at the solution
"""

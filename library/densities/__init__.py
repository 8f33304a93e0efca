"""Log densities and log distribution functions, with Stan's names and parameters, and every constant.

Each is written so that what depends on scalars alone is computed once, before it meets the data.
"""

"""`sample`. nutpie's NUTS draws, and arviz-stats judges the draws. Both are imported on first use.

requests.py  from a request to its answer
support.py   bounds, as a change of variables inside the graph
density.py   the compiled log density, and where the chains start
chains.py    nutpie, and its threads
summary.py   statistics and warnings
"""

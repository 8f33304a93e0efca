"""Formulas: text -> tokens -> syntax tree -> ops. Nothing in one is ever executed as Python.

    parsing/       from text to the tree of syntax.py, whose nodes know their places
    flow.py        which names each statement reads and writes
    lowering/      from the tree to ops, branches and loops, which go to a host
    formula.py     a parsed formula, and what it takes from outside
    habits.py      warns of what is valid, but probably meant otherwise; foreign.py knows other languages' names
    function.py    a formula as a function of the service, whose host is in tracing.py and graph_host.py
    diagnosis.py   finds where its NaNs arose

The client imports formula.py, so only the last four files may import `gradients`.
"""

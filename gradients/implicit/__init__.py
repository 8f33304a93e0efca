"""Values that are defined by a function: an equation's solution, a root, a minimum and an integral.

Each solver is a graph of ordinary ops around a While, so it is compiled with whatever calls it. It is issued as a Call
with custom rules, which give the solution's derivatives and not those of the iterations.

    closures.py     the user's function as a graph, and the means to write loops around it
    marching.py     adaptive steps along an interval, which ode.py and quadrature.py share
    steppers.py     one step of an explicit or a stiff method
    ode.py, quadrature.py, roots.py   the solvers and their derivatives
    newton.py       the iterations for a root and for a minimum

It may import the transforms, and not `functions/`.
"""

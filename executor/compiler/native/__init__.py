"""Compiles a graph to machine code. Start at compilation.py.

lowering/ says each op as lazy tensors, nests/ fuses those into loops, procedures/ has the work that does not fuse,
driver.py and loops.py call it all in order, teams.py on several threads, and llvm/ writes and loads the code.
routine.py runs that, in the stages of stages.py.
"""

"""Native code for work that is no formula of one element: products, factorisations, running sums, draws and so on.

A lowering rule hands a `Procedure` to `Builder.task`. These files write IR with llvm/, and know nothing of graphs.
"""

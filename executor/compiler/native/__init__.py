"""Compiles a graph to machine code: lower to lazy tensors, fuse into nests, place buffers, emit LLVM IR."""

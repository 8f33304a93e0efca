"""Linear algebra. A function of a matrix works on the last two axes, and takes any before them as a batch."""

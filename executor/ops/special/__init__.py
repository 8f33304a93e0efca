"""The special functions of statistics, and the internal ops that give their derivatives accurately in the tails."""

"""Functions: defined by commands or by a formula, and traced into a graph once per signature.

definition.py checks one, tracing.py traces it with an interpreter/, and evaluation.py adds its derivatives.
static.py gives a trace the values that decide its shapes.
"""

"""Functions and formulas: definitions, traced into graphs once per signature."""

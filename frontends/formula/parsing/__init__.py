"""From a formula's text to its syntax tree, by recursive descent.

    tokens.py        cuts the text up
    cursor.py        the parser's place among the tokens, and the errors that it raises there
    expressions.py, statements.py   a method for each rule of the grammar
    hints.py         what to write instead, after a syntax error

No word is reserved. One such as `for` or `lambda` is a keyword only where it could not be a name.
"""

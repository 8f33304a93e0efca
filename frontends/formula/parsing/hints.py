"""What to write instead, after a syntax error. A hint is given only where the text shows which habit was at work."""

import re

_CHARACTERS = {
    "{": "group with round brackets",
    "}": "group with round brackets",
    "\\": "a formula is not LaTeX: write (a)/(b), sqrt(x) and exp(x)",
    "?": "write `a if condition else b`, or where(condition, a, b) for each element",
    "'": "close the string on the same line",
    '"': "close the string on the same line",
    "Σ": "write sum(x)",
    "∑": "write sum(x)",
    "∏": "write prod(x)",
    "‖": "write sqrt(sum(x^2)) for a norm",
    "⁻": "write ^(...) for a power that is not a whole number",
}
_AFTER_A_VALUE = re.compile(r"[\w)\]]$")
_BLOCKS = "end the line with a colon, and indent the lines of the block"
_COUNTING = "write `for i in range(n):`, which counts from 0 to n - 1"
_WORDS = {
    "in": "write any(x == [1, 2]) to test for a member",
    "mod": "write a % b",
    "then": _BLOCKS,
    "else": "an `else` stands under its `if`, with the same indentation",
    "elif": "an `elif` stands under its `if`, with the same indentation",
    "append": "a tensor cannot grow; write a comprehension, or start from h = zeros(n) and assign h[t] = ...",
}
_START = r"(?:^|[;\r\n])\s*"
# Each is tried on the text before the unexpected token, and on the text from it on.
_HABITS = [
    (r"\bfor\s*\(\s*\w+\s*$", r"in\b|=", _COUNTING),
    (r"\bfor\s+\w+\s*$", r"=", _COUNTING),
    (r"\bfor\s+\w+\s+in\s+\w+:$", r"\w", _COUNTING),
    (r"<-[^;\r\n]*[;\r\n\s]+$", r"", "assign with =, as `<-` compares with a negative number"),
    (_START + r"\w+\s*$", r":=", "assign with ="),
    (r"%$", r"\*%", "write @ for a matrix product"),
    (r"%$", r"%", "write a % b for a remainder"),
    (r"%$", r"/%", "write a // b to divide and round down"),
    (r"&$", r"&", "write `and`, or (a) & (b) for each element"),
    (r"\|$", r"\|", "write `or`, or (a) | (b) for each element"),
    (r"[\w)\]]\s*$", r"~=", "write != for 'not equal'"),
    (r"[\w)\]]\s*$", r"~", "y ~ normal(m, s) is sum(normal_lpdf(y, m, s)), and for a fit y ~ a*x is y - a*x"),
    (r"[\w)\]]\s*\.$", r"[*/^]", "operators already work element by element, so leave out the dot"),
    (r"\b(?:stats|dist|distributions)\.$", r"\w", "densities have Stan's names, as in normal_lpdf(y, mu, sigma)"),
    (
        r"\b(?:np|jnp|jax|numpy|math|Math|tf|torch|tw|scipy|sp|special|linalg)\.$",
        r"\w",
        "write the function's name alone, as in exp(x)",
    ),
    (r"[\w)\]]\.$", r"copy\(", "leave it out, as assigning to a part of one name changes no other"),
    (r"[\w)\]]\.$", r"(?!append)\w+\(", "there are no methods; write sum(x) for x.sum()"),
    (_START + r"(?:import|from)\s+$", r"\w", "there is nothing to import; every function is there by its name"),
    (_START + r"(?:global|nonlocal)\s+$", r"\w", "a function changes nothing outside it; return the value"),
    (_START + r"(?:real|int|vector|matrix|var|let|const)(?:\[.*\])?\s+$", r"\w", "names need no declaration"),
    (_START + r"function\s+$", r"\w|\[", "write `def f(x):`, and indent its lines"),
    (_START + r"(?:assert|raise)\s+$", r"\w", "a formula has no checks of its own; write `a if condition else nan`"),
    (_START + r"else\s+$", r"if\b", "write `elif`"),
    (_START + r"return\s+$", r"", "outside a `def`, leave out `return`, as the last expression is the value"),
    (_START + r"\w+\([\w\s,]*\)\s*$", r"=(?!=)", "a formula is the right-hand side alone; for a function, write `def`"),
    (r"\b(?:if|elif|while)\s[^:\r\n]*$", r"=(?!=)", "compare with =="),
    (r"[(,]\s*[^(),=]*\w\s*$", r"=(?!=)", "compare with =="),
    (r"<$", r">", "write != for 'not equal'"),
    (r"=$", r"[<>]", "write <= or >="),
    (r"(?:^|[-+*/^(,=;])\s*$", r"\|[^|]+\|", "write abs(x) for |x|"),
    (r"\[\s*$", r",", "write : for a whole axis, as in x[:, 0]"),
    (r"(?:^|[-+*/(,=])\s*\d+$", r":\w", "write arange(a, b) for the numbers from a to b - 1"),
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹]\s*$", r"\(", "write * to multiply, and sin(x)^2 for the square of a function"),
    (_START + r"$", r"//|%", "a comment starts with #"),
    (_START + r"(?:if|elif|else|while|for|def)\b[^:\r\n]*$", r"[\r\n]|$", _BLOCKS),
    (_START + r"$", r"end\b", "a block ends where its indentation does"),
]


def for_character(text: str, at: int) -> str | None:
    after_value = _AFTER_A_VALUE.search(text[max(at - 1, 0) : at])
    line = text[max(text.rfind("\n", 0, at) + 1, at - 200) : at]
    if text[at] == "{" and (word := re.search(r"\b(?:for|if|else|while|function|model|data)\b", line)):
        return f"{_COUNTING}, and indent the lines of the block" if word[0] == "for" else _BLOCKS
    if text[at] == "$" and after_value:
        return "each column is an input of its own, so write its name alone"
    if text[at] == "!":
        return "write exp(lgamma(n + 1)) for a factorial" if after_value else "write `not`, or ~(condition)"
    if text[at] == "'" and after_value:
        return "write x.T for a transpose; a name cannot hold a prime"
    return _CHARACTERS.get(text[at])


def for_token(text: str, at: int) -> str | None:
    before, after = text[max(at - 200, 0) : at], text[at : at + 200]
    for earlier, later, hint in _HABITS:
        if re.match(later, after) and re.search(earlier, before):
            return hint
    return _WORDS.get(re.split(r"\W", after, maxsplit=1)[0])


def for_neighbours(first: str, second: str, is_function: bool) -> str | None:
    """For two values with no operator between them."""
    if is_function:
        return f"write {first}(...) to call a function"
    return None if first[0].isdigit() and second[0].isdigit() else "write * to multiply"

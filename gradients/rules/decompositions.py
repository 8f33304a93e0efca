"""Rules of the decompositions, and of the functions of a matrix that rest on them.

An eigenvector or a singular vector has no derivative where its value is repeated. It then gets NaN, also where rounding
has split the values, since a quotient of rounding errors would look plausible. `request`, if it is given, has a mask
for each output that says which columns reach the target (`masks/patterns.py`), and the others do no harm.

A complex vector is turned so that its largest element is positive. The rules are first written for vectors that do not
turn about themselves, and `_with_turn` and `_turn` add that.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ops.notation import conjugated, constant, op, real_part
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.masks.algebra import Mask, both, either
from tapewire.gradients.registry import define, define_tangent
from tapewire.gradients.rules.linalg import adjoint_of, product, transposed


def _select(condition: Mask, x: Any, y: Any) -> Any:
    return op("SelectV2", condition, x, y) if isinstance(condition, Term) else x if condition else y


def _spoiled(x: Term, where: Mask) -> Any:
    """NaN there, in the value and in its derivatives."""
    return x if where is False else x * _select(where, math.nan, op("OnesLike", x))


def _is_diagonal(beside: Term, size: int) -> Any:
    steps = constant(beside, "Range", limit=size, dtype="int64")
    return steps[:, None] == steps


def _diagonal(x: Term) -> Any:
    size = x.shape[-1]
    return x.reshape(*x.shape[:-2], size * size)[..., :: size + 1]


def _hermitian(x: Term) -> Any:
    return (x + adjoint_of(x)) * 0.5


def _noise(sizes: Term) -> Any:
    """How near two of these may be and still count as one. It has the shape of a matrix of one element."""
    return op("Max", abs(sizes), axis=-1, keep_dims=True)[..., None] * float(np.finfo(sizes.dtype).eps) ** 0.75


class _Gaps(NamedTuple):
    """Of a matrix's eigenvalues or singular values."""

    # 1 / (values[j] - values[i]), but 0 where they count as one.
    inverse: Any
    # A row that says which are repeated.
    is_tied: Any
    is_diagonal: Any

    @classmethod
    def of(cls, values: Term) -> "_Gaps":
        gaps, is_diagonal = values[..., None, :] - values[..., None], _is_diagonal(values, values.shape[-1])
        is_near = abs(gaps) <= _noise(values)
        is_tied = op("Any", is_near & ~is_diagonal, axis=-2, keep_dims=True)
        return cls(_select(is_near, 0, 1 / _select(is_near, 1, gaps)), is_tied, is_diagonal)


def _by_values(g: Term, left: Term, right: Term, used: Mask) -> Any:
    """The choice shows a second pass that the vectors of unused values reach nothing."""
    return product(_select(used, left, 0) * g[..., None, :], _select(used, right, 0), flip_b=True)


def _total(terms: Sequence[Any]) -> Any:
    return sum(terms[1:], terms[0])


def _dot(a: Term, b: Term) -> Any:
    """Of each pair of columns."""
    return op("Sum", conjugated(a) * b, axis=-2)


def _pivots(vectors: Term) -> Any:
    """In each column, 0 but for the reciprocal of the element that was made positive."""
    real, rows = op("Real", vectors), constant(vectors, "Range", limit=vectors.shape[-2], dtype="int64")
    is_pivot = rows[:, None] == op("ArgMax", real, axis=-2)[..., None, :]
    return _select(is_pivot, 1 / _select(is_pivot, real, 1), 0)


def _turn(vectors: Term, moved: Term) -> Any:
    """A row: the rate at which each column must turn for its pivot to stay real."""
    return op("Complex", 0, -op("Sum", _pivots(vectors) * op("Imag", moved), axis=-2, keep_dims=True))


def _with_turn(g: Any, vectors: Term, by_phase: Term) -> Any:
    """The adjoint of `_turn`, added to g. `by_phase` is the `_dot` of the gradients and the vectors that turn."""
    found = op("Complex", 0, _pivots(vectors) * op("Imag", by_phase)[..., None, :])
    return found if g is None else g + found


def _turns(vectors: Term) -> bool:
    return vectors._spec.is_complex and vectors.size > 0


def _tangent_with_turn(vectors: Term, moved: Term) -> Any:
    return moved + vectors * _turn(vectors, moved) if _turns(vectors) else moved


def _gradient_with_turn(vectors: Term, g: Term) -> Any:
    """The adjoint of `_tangent_with_turn`."""
    return _with_turn(g, vectors, _dot(g, vectors)) if _turns(vectors) else g


def _eigh(gs: Sequence[Any], out: Term, aux: Term, request: Any) -> list[Any]:
    """The input stands for a Hermitian matrix, so its gradient is Hermitian too."""
    used, terms = request or [True] * 2, []
    if gs[0] is not None:
        terms.append(_by_values(gs[0], aux, aux, used[0]))
    if gs[1] is not None:
        gaps, g = _Gaps.of(out), _gradient_with_turn(aux, gs[1])
        turn = gaps.inverse * product(aux, _spoiled(g, both(gaps.is_tied, used[1])), flip_a=True)
        terms.append(product(aux, product(_hermitian(turn), aux, flip_b=True)))
    return [_total(terms)]


def _eigh_tangent(t: Term, out: Term, aux: Term) -> list[Any]:
    gaps, moved = _Gaps.of(out), product(_hermitian(t), aux)
    vectors = _tangent_with_turn(aux, product(aux, gaps.inverse * product(aux, moved, flip_a=True)))
    return [real_part(_dot(aux, moved)), _spoiled(vectors, gaps.is_tied)]


def _across(vectors: Term, moved: Term) -> Any:
    """Without the part of each column that would change its vector's length. This is its own adjoint."""
    return moved - vectors * op("Real", _dot(vectors, moved))[..., None, :]


def _eig(gs: Sequence[Any], out: Term, aux: Term, request: Any) -> list[Any]:
    """Where the eigenvectors are no basis, there are no left ones, and all is NaN."""
    used, left, terms = request or [True] * 2, op("_LogDeterminantSlope", aux), []
    if gs[0] is not None:
        terms.append(_by_values(gs[0], left, aux, used[0]))
    if gs[1] is not None:
        gaps, g = _Gaps.of(out), _across(aux, _gradient_with_turn(aux, gs[1]))
        mixed = conjugated(gaps.inverse) * product(aux, _spoiled(g, both(gaps.is_tied, used[1])), flip_a=True)
        terms.append(product(left, product(mixed, aux, flip_b=True)))
    return [_total(terms)]


def _eig_tangent(t: Term, out: Term, aux: Term) -> list[Any]:
    gaps, moved = _Gaps.of(out), product(op("_LogDeterminantSlope", aux), product(t, aux), flip_a=True)
    vectors = _tangent_with_turn(aux, _across(aux, product(aux, gaps.inverse * moved)))
    return [_diagonal(moved), _spoiled(vectors, gaps.is_tied)]


class _Singular(NamedTuple):
    """What the rules of Svd divide by. A value of 0 ties with the null space, if the matrix is not square.

    It also leaves a complex u's phase open. That phase moves against v's, by the diagonal of `sums`.
    """

    gaps: Any
    sums: Any
    values: Any
    is_tied: Any

    @classmethod
    def of(cls, values: Term, left: Term, right: Term) -> "_Singular":
        gaps, row, noise = _Gaps.of(values), values[..., None, :], _noise(values)
        sums, is_zero = row + values[..., None], row <= noise
        is_void = sums <= noise if _turns(left) else gaps.is_diagonal | (sums <= noise)
        is_tied = gaps.is_tied if left.shape == right.shape and not _turns(left) else gaps.is_tied | is_zero
        return cls(gaps.inverse, _select(is_void, 0, 1 / _select(is_void, 1, sums)), _select(is_zero, 1, row), is_tied)


def _outside(basis: Term, x: Term) -> Any:
    """The part of x's columns that the basis does not span."""
    return x - product(basis, product(basis, x, flip_a=True))


def _svd(gs: Sequence[Any], outputs: Sequence[Term], request: Any) -> list[Any]:
    (values, left, right), used = outputs, request or [True] * 3
    terms = [] if gs[0] is None else [_by_values(gs[0], left, right, used[0])]
    if gs[1] is not None or gs[2] is not None:
        inverse = _Singular.of(values, left, right)
        if _turns(right):
            by_phase = _total([_dot(g, x) for g, x in zip(gs[1:], (left, right), strict=True) if g is not None])
            gs, used = [*gs[:2], _with_turn(gs[2], right, by_phase)], [*used[:2], either(used[1], used[2])]
    for k, own, other in ((1, left, right), (2, right, left)):
        if gs[k] is not None:
            g = _spoiled(gs[k], both(inverse.is_tied, used[k]))
            turn = product(own, g, flip_a=True)
            found = product(own, (turn - adjoint_of(turn)) * ((inverse.gaps + inverse.sums) * 0.5))
            if own.shape[-2] > own.shape[-1]:
                found = found + _outside(own, g) / inverse.values
            terms.append(product(found, other, flip_b=True) if k == 1 else product(other, found, flip_b=True))
    return [_total(terms)]


def _svd_tangent(t: Term, outputs: Sequence[Term]) -> list[Any]:
    values, left, right = outputs
    inverse, images = _Singular.of(values, left, right), (product(t, right), product(t, left, flip_a=True))
    found = []
    for own, image in zip((left, right), images, strict=True):
        within = product(own, image, flip_a=True)
        even = _hermitian(within)
        moved = product(own, even * inverse.gaps + (within - even) * inverse.sums)
        if own.shape[-2] > own.shape[-1]:
            moved = moved + _outside(own, image) / inverse.values
        found.append(moved)
    if _turns(right):
        turn = _turn(right, found[1])
        found = [found[0] + left * turn, found[1] + right * turn]
    return [real_part(_dot(left, images[0])), *(_spoiled(moved, inverse.is_tied) for moved in found)]


def _qr(gs: Sequence[Any], out: Term, aux: Term, needs: Sequence[bool]) -> list[Any]:
    """A column that depends on those before it leaves q without a derivative. Columns past a square only follow q."""
    q, count = out, out.shape[-1]
    by_q, by_r = (x.full(x.handle.spec, 0) if g is None else g for g, x in zip(gs, (out, aux), strict=True))
    r, rest, by_r, by_rest = aux[..., :count], aux[..., count:], by_r[..., :count], by_r[..., count:]
    if rest.size:
        by_q = by_q + product(product(q, rest), by_rest, flip_b=True)
    lower = op("_Triangle", product(r, by_r, flip_b=True) - product(by_q, q, flip_a=True), lower=True, diagonal=0.5)
    lengths = op("Sum", abs(r), axis=-2, keep_dims=True)
    is_dependent = abs(_diagonal(r))[..., None, :] <= lengths * float(np.finfo(r.dtype).eps) ** 0.75
    sides = adjoint_of(by_q + product(q, lower + adjoint_of(lower)))
    found = adjoint_of(op("MatrixTriangularSolve", _spoiled(r, is_dependent), sides, lower=False))
    return [op("ConcatV2", found, product(q, by_rest), axis=-1) if rest.size else found]


def _pseudo_inverse(g: Term, x: Term, out: Term) -> Any:
    """Golub and Pereyra's, for a rank that stays the same. No product is square in the longer side."""
    if x.shape[-2] < x.shape[-1]:
        return adjoint_of(_pseudo_inverse(adjoint_of(g), adjoint_of(x), adjoint_of(out)))
    turned = product(out, g, flip_b=True)
    beyond_range = product(adjoint_of(g) - product(x, turned), product(out, out, flip_b=True))
    beyond_rows = turned - product(turned, product(out, x))
    return beyond_range + product(out, beyond_rows - adjoint_of(turned), flip_a=True)


def _exponential_slope(x: Term, direction: Term) -> Any:
    """A corner of the exponential of [[x, direction], [0, x]]. A large direction would cost it accuracy."""
    size = x.shape[-1]
    scale = op("_Binade", op("Max", abs(direction), axis=[-2, -1], keep_dims=True))
    top, bottom = op("ConcatV2", x, direction / scale, axis=-1), op("ConcatV2", op("ZerosLike", x), x, axis=-1)
    return op("MatrixExponential", op("ConcatV2", top, bottom, axis=-2))[..., :size, size:] * scale


def _determinant_third(g: Term, x: Term, y: Term) -> Any:
    """Through the inverse, and so NaN at a singular matrix."""
    inverse = adjoint_of(op("_LogDeterminantSlope", x))
    p, q = product(inverse, g), product(inverse, y)
    pq = product(p, q)
    p_trace, q_trace, pq_trace = (op("Sum", _diagonal(m), axis=-1)[..., None, None] for m in (p, q, pq))
    found = inverse * (p_trace * q_trace - pq_trace) + product(pq + product(q, p) - p * q_trace - q * p_trace, inverse)
    return transposed(found) * op("MatrixDeterminant", x)[..., None, None]


define("Eig", _eig)
define("SelfAdjointEigV2", _eigh)
define("Svd", _svd)
define("Qr", _qr)
define("MatrixPseudoInverse", _pseudo_inverse)
define("MatrixExponential", lambda g, x: _exponential_slope(adjoint_of(x), g))
define("MatrixDeterminant", lambda g, x: g[..., None, None] * op("_Cofactors", x))
define("_Cofactors", lambda g, x: op("_CofactorsSlope", x, g))
define("_CofactorsSlope", _determinant_third, lambda g, x: op("_CofactorsSlope", x, g))

define_tangent("Eig", _eig_tangent)
define_tangent("SelfAdjointEigV2", _eigh_tangent)
define_tangent("Svd", _svd_tangent)
define_tangent("MatrixExponential", lambda t, x: _exponential_slope(x, t))
define_tangent("_Cofactors", lambda t, x: op("_CofactorsSlope", x, t))

"""Batching rules of products, linear algebra and the ops of networks.

A shared operand is never repeated: the batch joins an axis of the other operand, and there is one large product.
"""

import itertools
from typing import Any

from tapewire.executor.ops.math.einsum import read_equation
from tapewire.executor.ops.nn.convolution import geometry
from tapewire.executor.ops.notation import conjugated, op
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.transforms.batching.batcher import BatchedOp, moved, rule

# Its inputs' leading axes are separate problems already.
rule(
    "Cholesky MatrixInverse LogMatrixDeterminant _LogDeterminantSlope _Triangle _Exponents FFT IFFT RFFT IRFFT",
    "Eig SelfAdjointEigV2 Svd Qr MatrixPseudoInverse MatrixExponential MatrixDeterminant _Cofactors _CofactorsSlope",
    "Softmax LogSoftmax _Balance _Recenter SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
)(lambda call: call.again(*call.all_stacked()))


def _flipped(x: Term, flip: bool = True) -> Term:
    return moved(x, x.ndim - 1, x.ndim - 2) if flip else x


@rule("MatMul BatchMatMulV2")
def _product(call: BatchedOp) -> Any:
    (a, b), (flip_a, flip_b), (result,) = call.inputs, call.attrs.values(), call.bound.outputs
    if not call.batched[1] and b.ndim == 2:
        rows = _flipped(a, flip_a)
        return op("MatMul", rows.reshape(-1, rows.shape[-1]), b, transpose_b=flip_b)
    if not call.batched[0] and a.ndim == 2:
        columns = _flipped(b, not flip_b)
        product = op("MatMul", columns.reshape(-1, columns.shape[-1]), a, transpose_b=not flip_a)
        return _flipped(product.reshape(*columns.shape[:-1], result.shape[-2]))
    a, b = call.aligned(0, result.rank), call.aligned(1, result.rank)
    if result.is_complex:  # the flags would conjugate too
        return op("BatchMatMulV2", _flipped(a, flip_a), _flipped(b, flip_b))
    return op("BatchMatMulV2", a, b, adj_x=flip_a, adj_y=flip_b)


@rule("_ComplexBatchMatMul")
def _adjoint_product(call: BatchedOp) -> Any:
    """Once the conjugates are taken, its flags only transpose."""
    call.inputs = [conjugated(x) if flip else x for x, flip in zip(call.inputs, call.attrs.values(), strict=True)]
    return _product(call)


@rule("Einsum")
def _einsum(call: BatchedOp) -> Any:
    equation = read_equation(call.attrs["equation"], call.bound.inputs)
    label = next(x for x in map(chr, itertools.count(ord("A"))) if x.isalpha() and x not in equation.sizes)
    terms = [label * batched + term for term, batched in zip(equation.terms, call.batched, strict=True)]
    sizes = {**equation.sizes, label: call.size}
    inputs = [x.reshape([sizes[letter] for letter in term]) for x, term in zip(call.inputs, terms, strict=True)]
    result = label + "".join(letter for letter in equation.result if sizes[letter] != 1)
    return call.again(*inputs, equation=f"{','.join(terms)}->{result}")


@rule("MatrixSolve MatrixTriangularSolve")
def _solve(call: BatchedOp) -> Any:
    (result,) = call.bound.outputs
    rhs = call.aligned(1, result.rank)
    if call.batched[0]:
        return call.again(call.aligned(0, result.rank), rhs)
    columns = moved(rhs, 0, result.rank - 1)
    solved = call.again(call.inputs[0], columns.reshape(*columns.shape[:-2], -1))
    return moved(solved.reshape(*result.shape[:-1], call.size, result.shape[-1]), result.rank - 1, 0)


def _more_images(call: BatchedOp, count: int) -> Any:
    """The batch joins the first axis of the first `count` inputs."""
    images = [x.reshape(-1, *x.shape[2:]) for x in map(call.stacked, range(count))]
    shape = {"shape": (len(images[0]), *call.attrs["shape"][1:])} if "shape" in call.attrs else {}
    return call.again(*images, *call.inputs[count:], **shape)


@rule("MaxPool _MaxPoolScatter _MaxPoolGather AvgPool _AvgPoolSpread")
def _pooling(call: BatchedOp) -> Any:
    return _more_images(call, len(call.inputs))


@rule("Conv2D Conv2DTranspose _Conv2DFilter")
def _convolution(call: BatchedOp) -> Any:
    name, groups = call.bound.op.name, geometry(call.bound).groups
    if call.batched == (True, False) and name != "_Conv2DFilter":
        return _more_images(call, 1)
    # The batch joins each group's output channels, or else each of its members has groups of its own.
    is_shared = call.batched == (False, True) and name != "Conv2DTranspose"
    outer, (result,) = groups if is_shared else 1, call.bound.outputs

    def joined(x: Term) -> Term:
        channels = moved(x.reshape(*x.shape[:4], outer, x.shape[4] // outer), 0, 4)
        return channels.reshape(*x.shape[1:4], call.size * x.shape[4])

    shape = {"shape": (*result.shape[:3], call.size * result.shape[3])} if "shape" in call.attrs else {}
    found = call.again(call.inputs[0] if is_shared else joined(call.stacked(0)), joined(call.stacked(1)), **shape)
    return moved(found.reshape(*result.shape[:3], outer, call.size, result.shape[3] // outer), 4, 0)

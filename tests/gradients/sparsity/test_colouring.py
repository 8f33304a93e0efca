"""Reachability against a matrix power, and colourings by reading a known matrix back."""

import numpy as np
import pytest
from scipy import sparse

from tapewire.gradients.sparsity.colouring import coloured
from tapewire.gradients.sparsity.elements import Budget
from tapewire.gradients.sparsity.patterns import Pattern
from tapewire.gradients.sparsity.reachability import Network, reachability


@pytest.mark.parametrize("seed", range(12))
def test_reachability_is_the_transitive_closure(seed):
    rng = np.random.default_rng(seed)
    sources, targets, count = 12, 9, 120
    tails, heads = rng.choice(np.r_[:sources, sources + targets : count], 170), rng.integers(sources, count, 170)
    closure = np.eye(count)
    closure[heads, tails] = 1
    for _ in range(7):
        closure = np.sign(closure @ closure)
    network = Network(tails.astype("i4"), heads.astype("i4"), rng.integers(0, 5, count), sources, targets)
    found = reachability(network.without_cycles(), Budget(1 << 30))
    assert (found.toarray() == closure[sources : sources + targets, :sources]).all()


def passes_to_read_back(matrix, symmetric=False, allows_forward=True):
    matrix = sparse.csr_array(matrix)
    matrix.sum_duplicates()
    counts, columns, rows, places = coloured(Pattern(matrix.astype(bool), symmetric), allows_forward)
    forward = [matrix @ (columns == colour) for colour in range(counts.forward)]
    reverse = [(rows == colour) @ matrix for colour in range(counts.reverse)]
    np.testing.assert_array_equal(np.concatenate([[], *forward, *reverse])[places], matrix.data)
    assert allows_forward or not forward
    return sum(counts)


@pytest.mark.parametrize("allows_forward", [True, False])
@pytest.mark.parametrize("density", [0, 0.03, 0.2, 1])
def test_every_entry_is_read_alone(density, allows_forward):
    rng = np.random.default_rng(0)
    for _ in range(5):
        matrix = rng.normal(size=(40, 40)) * (rng.random((40, 40)) < density * rng.exponential(size=(40, 1)))
        passes_to_read_back(matrix[:25], False, allows_forward)
        passes_to_read_back(matrix.T[:, :25], False, allows_forward)
        passes_to_read_back(matrix + matrix.T, True, allows_forward)


def test_dense_rows_and_columns_take_few_passes():
    rng, n = np.random.default_rng(0), 2000
    band = sparse.diags_array([rng.random(n - abs(k)) + 1 for k in (-1, 0, 1)], offsets=(-1, 0, 1)).tolil()
    assert passes_to_read_back(band) == passes_to_read_back(band + band.T, True) == 3
    band[7, :], band[:, 11] = rng.random(n) + 1, rng.random((n, 1)) + 1
    assert passes_to_read_back(band) <= 6
    assert passes_to_read_back(band + band.T, True) <= 7


def test_nested_and_crossed_effects_take_few_passes():
    rng, pupils = np.random.default_rng(0), np.arange(2000).repeat(3)

    def hessian(*factors):
        parts = [sparse.csr_array((rng.random(6000) + 1, (np.arange(6000), g))) for g in factors]
        design = sparse.hstack([*parts, sparse.csr_array(rng.random((6000, 2)))])
        product = design.T @ design
        return product + product.T

    assert passes_to_read_back(hessian(pupils, pupils // 20, pupils // 200), True) <= 6
    assert passes_to_read_back(hessian(pupils, rng.integers(0, 30, 6000)), True) <= 33

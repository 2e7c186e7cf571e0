import itertools

import jax
import numpy as np
import pytest
from helpers import parse

from mesokin.master.condition import as_condition, satisfied, scope_at
from mesokin.rare.target import Target, clauses_of

NET = parse("0 <-> A, 1, 1; 2 A <-> B, 1, 1; total := A + 2 * B; volume = 10")
KINETICS = jax.tree.map(np.asarray, jax.jit(lambda net: net.kinetics())(NET))
GRID = np.array(list(itertools.product(range(12), repeat=2)), float)


def distances(text):
    condition = as_condition(NET.structure, text)
    target = Target.of(clauses_of(NET.structure, condition), KINETICS, np.zeros(2), np)
    found = target.distances(scope_at(KINETICS, GRID, np), np)
    return np.min(found, axis=0), satisfied(condition, KINETICS, GRID, np)


def random_condition(rng, depth):
    if not depth:
        side = rng.choice(["A", "total", "A * B", "abs(A - B)", "max(A, B)", "min(A, B)"])
        return f"{side} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {rng.integers(8) / 10}"
    left, right = (random_condition(rng, depth - 1) for _ in range(2))
    return f"{rng.choice(['', 'not '])}({left} {rng.choice(['and', 'or'])} {right})"


@pytest.mark.parametrize("seed", range(40))
def test_the_distance_is_zero_just_where_the_condition_holds(seed):
    found, holds = distances(random_condition(np.random.default_rng(seed), seed % 2))
    assert np.array_equal(found == 0, holds)
    assert (found[~holds] >= 1).all()


@pytest.mark.parametrize("text", ["total >= 1.5", "total > 1.4", "total > 1.43"])
def test_distances_count_the_missing_molecules(text):
    np.testing.assert_allclose(distances(text)[0], np.maximum(15 - GRID @ [1, 2], 0))

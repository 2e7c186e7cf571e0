import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mesokin.numerics import compiled


@pytest.mark.slow
def test_much_compiling_releases_our_code_and_not_the_users(monkeypatch):
    monkeypatch.setattr(compiled, "_MOST_TRACES", 8)
    traces, constants = [], []

    @compiled.jit
    def ours(x):
        constant = np.arange(len(x) + 1.0)
        constants.append(weakref.ref(constant))
        return jnp.append(x, 1.0) @ constant

    @jax.jit
    def users(x):
        traces.append(x)
        return ours(x)

    assert users(np.ones(1)) == 1
    for size in range(2, 34):
        assert ours(np.ones(size)) == size * (size + 1) / 2
    gc.collect()
    # What is still compiled keeps its constant alive.
    assert 0 < sum(constant() is not None for constant in constants) <= 10
    assert users(np.ones(1)) == 1
    assert len(traces) == 1


def test_what_is_no_array_stays_static():
    traces = []

    @compiled.filter_jit
    def scale(x, *, by, name=None):
        traces.append(by)
        return x * by, name

    assert scale(np.ones(()), by=2, name="a") == (2, "a")
    assert scale(np.zeros(()), by=2, name="a") == (0, "a")
    assert scale(np.ones(()), by=3) == (3, None)
    assert traces == [2, 3]

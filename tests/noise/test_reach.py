"""The LNA's estimated error where the noise reaches beyond the derivatives at rest."""

import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk

CASCADE = parse(
    """
    off <-> on, kon, koff; on -> on + X, 80; X -> 0, 1; off = 1
    0 => Y, (low * K^4 + high * X^4) / (K^4 + X^4); Y -> 0, 1
    """,
    {"kon": 0.01, "koff": 0.01, "low": 0.0, "high": 60.0, "K": 5.0},
)
SWITCH = parse("0 => P, 5 + 100 * P^4 / (K^4 + P^4); P -> 0, 1; K = 30")


@pytest.mark.slow
def test_a_promoter_that_takes_a_saturated_law_out_of_saturation():
    better = mk.lna(CASCADE).corrected()
    assert better.mean_error["Y"] == better.variance_error["Y"] == np.inf
    assert max(better.mean_error["X"], better.variance_error["X"]) < 1e-14
    assert "has no estimate, and may be above 10% for Y" in repr(better)
    # Off for a thousandth of the time, it still makes most of what it represses.
    repressed = CASCADE.set(kon=0.1, koff=1e-4, low=60.0, high=0.0)
    assert mk.lna(repressed).corrected().mean_error["Y"] == np.inf
    assert 0 < mk.lna(CASCADE.set(kon=50.0, koff=50.0)).corrected().variance_error["Y"] < 0.01


@pytest.mark.slow
def test_a_switch_has_no_estimate_however_it_is_called():
    def error(threshold):
        return mk.lna(SWITCH.set(K=threshold)).corrected().mean_error["P"]

    assert error(30.0) == error(40.0) == np.inf
    several, single = jax.jit(jax.vmap(error))(np.array([40.0, 5.0]))
    assert several == np.inf
    assert single == pytest.approx(float(error(5.0)))
    assert single < 0.01


@pytest.mark.slow
def test_a_kink_is_seen():
    net = parse("0 <-> A, 25, 1; 0 => X, 1 + v * max(A - 26, 0); X -> 0, 1; v = 1")
    n = np.arange(27, 100)
    excess = np.sum((n - 26) * np.exp(-25 + np.cumsum(np.log(25 / np.arange(1, 100)))[n - 1]))
    assert mk.lna(net).corrected().mean_error["X"] == np.inf
    assert mk.lna(net.set(v=0.04)).corrected().mean_error["X"] == pytest.approx(
        0.04 * excess, rel=0.2
    )

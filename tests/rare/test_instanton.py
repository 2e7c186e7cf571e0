import jax
import numpy as np
import pytest
from helpers import parse
from scipy import stats

from mesokin.master.condition import as_condition
from mesokin.master.space.transitions import transitions_of
from mesokin.rare.steered.coordinate import ReactionCoordinate
from mesokin.rare.steered.instanton import arriving, usual_course
from mesokin.rare.steered.tilt import log_chance_at, tilt_along
from mesokin.rare.target import Target, clauses_of

MOLECULES, LEFT = 5000, 1650


@pytest.fixture(scope="module")
def decay():
    """The coordinate and the path of molecules that decay unusually fast, until t = 1."""
    net, start = parse(f"X -> 0, 1; X = {MOLECULES}"), np.array([MOLECULES], float)
    kinetics = jax.tree.map(np.asarray, net.kinetics())
    clauses = clauses_of(net.structure, as_condition(net.structure, f"X <= {LEFT}"))
    target = Target.of(clauses, kinetics, start, np)
    coordinate = ReactionCoordinate(kinetics, transitions_of(net.structure, ["X"]), target, 0, 1.0)
    return coordinate, arriving(coordinate, usual_course(coordinate, start), 1.0, np.inf)


def test_the_action_is_the_binomial_rate_function(decay):
    share, chance = LEFT / MOLECULES, np.exp(-1)
    divergence = stats.entropy([share, 1 - share], [chance, 1 - chance])
    assert decay[1].action == pytest.approx(MOLECULES * divergence, abs=0.1)


@pytest.mark.parametrize("t", [0.0, 0.5, 0.9])
def test_a_tilt_gives_the_chance_beside_its_path(decay, t):
    coordinate, path = decay
    counts = np.round(path.at(np.array([t]))[0] + [-20, 0, 20])
    found = log_chance_at(tilt_along(coordinate, path), np.full(3, t), counts)
    np.testing.assert_allclose(found, stats.binom.logcdf(LEFT, counts[0], np.exp(t - 1)), atol=0.4)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import KEY, assert_within, parse
from rare_helpers import CASES, network, solve

import mesokin as mk
from mesokin.rare.estimator import sampler
from mesokin.rare.estimator.weights import Situation

FUTILE, P = network("futile_40"), CASES["futile_40"]["probability"]


def wssa(delta):
    return mk.WSSA({"k3": delta, "k6": 1 / delta})


def swssa(maximum):
    return mk.SWSSA({"k6": 0.6}, {"k3": 0.2}, maximum=maximum)


def exact_moment(method, power):
    """E[w^power] on the futile cycle, from a master equation whose jumps carry the weights."""
    states = [
        (1 - a, 100 - s5 - a - b, a, s5, 1 - b, b)
        for s5 in range(41, 101)
        for a in (0, 1)
        for b in (0, 1)
        if s5 + a + b <= 100
    ]
    index, x = {state: i for i, state in enumerate(states)}, np.array(states, float).T
    a = np.array([x[0] * x[1], x[2], 0.1 * x[2], x[3] * x[4], x[5], 0.1 * x[5]])
    factors = np.asarray(method.factors(Situation(FUTILE.structure, x, a, [], 0.0, 0.0, 0, 0.0)))
    generator = -np.diag(np.append(a.sum(axis=0), 0.0))
    for j, i in zip(*np.nonzero(a), strict=True):
        after = index.get(tuple(x[:, i] + FUTILE.stoichiometry[:, j]), -1)
        generator[i, after] += a[j, i] * factors[j, i] ** (1 - power)
    return scipy.linalg.expm(100 * generator)[index[1, 50, 0, 50, 1, 0], -1]


@pytest.mark.parametrize(
    ("method", "variance", "rel"),
    [(wssa(0.6), 0.0014556, 1e-4), (wssa(0.3), 1.03, 5e-3), (swssa(1.5), 0.00984, 1e-3)],
)
def test_the_factors_give_the_known_variances(method, variance, rel):
    assert exact_moment(method, 2) - P**2 == pytest.approx(variance, rel=rel)


@pytest.mark.parametrize("method", [wssa(0.6), swssa(1.5)])
def test_the_mean_and_the_variance_of_the_weights(method):
    found = solve("futile_40", key=KEY, method=method, n=10_000, check=False)
    assert_within(found.probability, found.stderr, P)
    second, fourth = (exact_moment(method, power) for power in (2, 4))
    seen = found.diagnostics.variance + found.probability**2
    assert_within(seen, np.sqrt((fourth - second**2) / 10_000), second)
    assert found.diagnostics.runs == 10_000


def test_a_sweep_compiles_once_and_a_bad_setting_is_refused(monkeypatch):
    solve("futile_40", key=KEY, method=wssa(0.6), n=1000, check=False)
    monkeypatch.setattr(sampler, "launch", lambda *_: pytest.fail("the runs were traced again"))
    found = solve("futile_40", key=KEY, method=wssa(0.7), check=False)
    assert found.interval[1] / found.probability - 1 <= 0.05
    with pytest.raises(mk.UnreliableError, match="failed its diagnostics") as caught:
        solve("futile_40", key=KEY, method=wssa(0.2), n=2000)
    assert caught.value.diagnostics.effective_runs < 200
    with pytest.raises(mk.SolveError, match="raise budget"):
        solve("futile_40", key=KEY, method=wssa(0.6), budget=1000)


def test_guided_factors_and_their_repairs():
    # Births at 1 and deaths at 4 must make up 7 in a unit of time, so α = 1 ± 10 / 5.
    distances = [jnp.array([[7.0], [6.0], [8.0]])]
    now = Situation(None, None, jnp.array([[1.0], [4.0]]), distances, 0.0, 1.0, 0, 0.0)
    np.testing.assert_allclose(mk.GuidedWSSA().factors(now)[:, 0], [3, 1])
    np.testing.assert_allclose(mk.GuidedWSSA("shift").factors(now)[:, 0], [4.01, 0.01])
    later = now._replace(left=7.0)
    np.testing.assert_allclose(mk.GuidedWSSA("rescale").factors(later)[:, 0], [9, 1])


def test_rescaling_refuses_a_negative_rate():
    with pytest.raises(mk.SolveError, match="negative rate"):
        solve("futile_40", key=KEY, method=mk.GuidedWSSA("rescale"))


@pytest.mark.slow
@pytest.mark.parametrize("method", [mk.Exact(), mk.GuidedWSSA()])
def test_plain_and_guided_simulation_are_unbiased(method):
    found = solve("futile_40", key=KEY, method=method, n=10_000)
    assert_within(found.probability, found.stderr, P)


@pytest.mark.slow
def test_a_sweep_under_vmap_gives_the_same_numbers_and_blanks_failures():
    def one(delta):
        return solve("futile_40", key=KEY, method=wssa(delta), n=2000)

    swept = jax.vmap(one)(jnp.array([0.6, 0.2]))
    assert swept.probability[0] == pytest.approx(float(one(0.6).probability), rel=1e-12)
    assert swept.status[1] == mk.Status.UNRELIABLE
    assert np.isnan(swept.probability[1])
    assert np.isfinite(swept.diagnostics.estimate[1])


def test_bad_settings_are_named():
    net = parse("0 -> X, k; X -> 0, 1; k = 1")

    def run(method):
        return mk.rare_event(net, "X > 9", t_max=1.0, key=KEY, method=method)

    calls = {
        "positive numbers": lambda: mk.WSSA({"k": 0.0}),
        "between 0 and 1": lambda: mk.SWSSA({"k": 1.5}, maximum=2.0),
        "did you mean 'reset'": lambda: mk.GuidedWSSA("resett"),
        "3 factors for 2 reactions": lambda: run(mk.WSSA([1.0, 2.0, 3.0])),
        "unknown reaction 'kk'": lambda: run(mk.WSSA({"kk": 2.0})),
        "two biases": lambda: run(mk.WSSA({"k": 2.0, 0: 3.0})),
    }
    for message, call in calls.items():
        with pytest.raises(mk.ModelError, match=message):
            call()

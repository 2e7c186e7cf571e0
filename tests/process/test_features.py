"""The table of methods by features: every cell is right, or is the table's refusal.

Each feature has a small module with a closed form. A method solves all the modules that it takes
as one network. They share nothing, so each species and each derivative still tests one cell.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_within, parse, sampled_in_ci
from scipy import stats

import mesokin as mk
from mesokin.process import features
from mesokin.process.findings import Feature

BASE = "0 -> M, 5; M -> 0, 1; M => M + P, 2 * M; P => 0, P; "
T = 2.0
TS = [T]
RATES = {name: 0.6 + 0.03 * i for i, name in enumerate("abcdefghjklv")}
TIMES = {"ta": 0.7, "tb": 1.2}
# The Gaussian methods get enough molecules to be exact, and keep clear of a law's jump.
MANY, CLEAR = 1e4, 1e-3


class Module(NamedTuple):
    """A network's text, its species, and its closed forms as functions of all values.

    `limit` is the solution of the rate equations, `variance` is that of linear noise times the
    volume, and `counts` gives the probabilities of 0, 1, ... molecules at a volume of 1.
    """

    text: str
    name: str
    limit: Callable | None = None
    variance: Callable | None = None
    counts: Callable | None = None


def two_deaths(first, second):
    """Of two molecules that die at these rates, one after the other."""
    one = first / (second - first) * (np.exp(-first * T) - np.exp(-second * T))
    return [1 - one - np.exp(-first * T), one, np.exp(-first * T)]


def survival_of_a(p):
    return np.exp(-p["a"] * (T**2 - p["ta"] ** 2 / 2))


def survivals_of_b(p):
    return np.exp(-p["b"] * p["tb"]), np.exp(-3 * p["b"] * (T - p["tb"]))


def variance_of_b(p):
    early, late = survivals_of_b(p)
    return 2 * early * late * (1 - late) + 4 * late**2 * early * (1 - early)


def counts_of_b(p):
    early, late = survivals_of_b(p)
    return early * stats.binom.pmf([0, 1, 2], 2, late) + [1 - early, 0, 0]


def limit_of_f(p):
    reached = min(np.log(2 / p["edge"]) / (2 * p["f"]), T)
    return 2 * np.exp(-2 * p["f"] * reached - p["f"] * (T - reached))


ALONG_TIME = {
    Feature.CHANGING_RATES: Module(
        "A -> 0, a * u * (1 + (t > ta)); A = 1",
        "A",
        survival_of_a,
        lambda p: survival_of_a(p) * (1 - survival_of_a(p)),
        lambda p: [1 - survival_of_a(p), survival_of_a(p)],
    ),
    Feature.TIMED_EVENTS: Module(
        "B -> 0, b; B = 1; when t >= tb: b = 3 * b, B = 2 * B",
        "B",
        lambda p: 2 * np.prod(survivals_of_b(p)),
        variance_of_b,
        counts_of_b,
    ),
    Feature.STATE_EVENTS: Module(
        "C -> 0, c; C = 2; when C <= 1.5: c = 2.5 * c",
        "C",
        lambda p: 1.5 * np.exp(-2.5 * (p["c"] * T - np.log(2 / 1.5))),
        counts=lambda p: two_deaths(2 * p["c"], 2.5 * p["c"]),
    ),
    Feature.EXACT_COUNTS: Module(
        "D -> 0, d; D = 2; when D == 1: d = 3 * d",
        "D",
        counts=lambda p: two_deaths(2 * p["d"], 3 * p["d"]),
    ),
    Feature.RANDOM_PARAMETERS: Module(
        "E -> 0, e; E = 1; when t >= 1: e = e * (1 + E)",
        "E",
        lambda p: np.exp(-p["e"] * (2 + np.exp(-p["e"]))),
        counts=lambda p: [1 - np.exp(-3 * p["e"]), np.exp(-3 * p["e"])],
    ),
    Feature.STATE_SWITCHES: Module(
        "F => 0, f * F * piecewise(2, F > edge, 1); F = 2",
        "F",
        limit_of_f,
        lambda p: limit_of_f(p) * (1 - limit_of_f(p) / 2),
        lambda p: two_deaths(4 * p["f"], p["f"]),
    ),
    Feature.DELAYED_EVENTS: Module(
        "G -> 0, g; G = 1; when t >= 0.25, delay = 0.25: g = 2 * g",
        "G",
        lambda p: np.exp(-3.5 * p["g"]),
        counts=lambda p: [1 - np.exp(-3.5 * p["g"]), np.exp(-3.5 * p["g"])],
    ),
    Feature.OPEN_ORDER: Module(
        "H -> 0, h; H = 1; when t >= 1.5, priority = h: h = 2 * h",
        "H",
        lambda p: np.exp(-2.5 * p["h"]),
    ),
    Feature.FRACTIONS: Module(
        "0 -> 0.5 J, j", "J", lambda p: p["j"] * T / 2, lambda p: p["j"] * T / 4
    ),
    Feature.NET_RATES: Module(
        "K => 0, k * (K - 0.5), net; K = 2", "K", lambda p: 0.5 + 1.5 * np.exp(-p["k"] * T)
    ),
    Feature.RATE_RULES: Module(
        "L' = -l * L^3; L = -2", "L", lambda p: -((0.25 + 2 * p["l"] * T) ** -0.5)
    ),
    Feature.COMPUTED_COUNTS: Module("0 => (t) O, 1", "O", lambda p: T**2 / 2),
    Feature.RESIZING: Module(
        "species M; M = 1; V := 1 + v * t; unit M: relative_volume = V",
        "M",
        lambda p: 1 / (1 + p["v"] * T),
    ),
    Feature.UNCOUNTED: Module("N -> 0, 1; N = 1; volume = ?", "N", lambda p: np.exp(-T)),
}
# These cannot share one network, so each method's own tests hold them to their closed forms.
REAL_CELLS = {
    Feature.BURSTS: Module("0 -> geometric(2) A, a; A -> 0, 1", "A"),
    Feature.CHANGING_BURSTS: Module("0 -> geometric(1 / (1 + A)) A, a; A -> 0, 1", "A"),
    Feature.GAMMA_DELAYS: Module("0 -> A, a, then A -> 0 after gamma(1, 0.5)", "A"),
    Feature.OPEN_DELAYS: Module("0 -> A, a, then A -> 0 after 1", "A"),
    Feature.FEEDBACK_DELAYS: Module("0 => A, a / (1 + A), then A -> 0 after 1", "A"),
    Feature.DRAWN_DELAYS: Module("0 -> A, a, then A -> 0 after uniform(1, 2)", "A"),
    Feature.CHANGING_DELAYS: Module("0 -> A, a, then A -> 0 after 1 + A", "A"),
    Feature.FIXED_CYCLES: Module("0 -> A, a; divide after 1", "A"),
    Feature.GAMMA_CYCLES: Module("0 -> A, a; divide after gamma(1, 0.5)", "A"),
    Feature.DRAWN_CYCLES: Module("0 -> A, a; divide after uniform(1, 2)", "A"),
    Feature.STATE_DIVISION: Module("0 -> A, a; divide when A >= 4", "A"),
    Feature.AGEING: Module("0 -> A, a * age; divide after 1", "A"),
    Feature.VARIATION: Module("0 -> A, r; A -> 0, 1; r ~ gamma(a, 0.5)", "A"),
    Feature.DRAWS: Module("A -> 0, a; A = 9; when t >= 1: A = binomial(A, 0.5)", "A"),
}
STATIONARY = {
    Feature.STATE_SWITCHES: Module(
        "0 => F, f * piecewise(1, F < 2.5, 0); F -> 0, 1",
        "F",
        lambda p: p["f"],
        lambda p: p["f"],
        lambda p: stats.poisson.pmf(range(4), p["f"]) / stats.poisson.cdf(3, p["f"]),
    ),
    Feature.FRACTIONS: Module(
        "0 -> 0.5 J, j; J -> 0, 1", "J", lambda p: p["j"] / 2, lambda p: 3 * p["j"] / 8
    ),
    Feature.NET_RATES: Module("K => 0, K - k, net; K = 2", "K", lambda p: p["k"]),
    Feature.RATE_RULES: Module("L' = -l - L; L = -2", "L", lambda p: -p["l"]),
    Feature.RESIZING: Module(
        "species M; M = 1; 0 -> Q, v; Q -> 0, 1; V := 1 + Q; unit M: relative_volume = V",
        "M",
        lambda p: 1 / (1 + p["v"]),
    ),
    Feature.UNCOUNTED: Module("0 -> N, 3; N -> 0, 1; volume = ?", "N", lambda p: 3.0),
}
# Every network has a fast species for the reductions, or a species to observe.
FAST = "0 <-> Z, 1e5, 1e5; Z = 1"


def network(modules, *more, **values):
    text = "\n".join([*(module.text for module in modules), *more])
    given = {**RATES, **TIMES, "edge": 1.5, "u": mk.Input([0, 10], [0.0, 10.0]), **values}
    volume = given.pop("volume", 1.0)
    used = {name: value for name, value in given.items() if re.search(rf"\b{name}\b", text)}
    return parse(text, used, volume=None if "?" in text else volume)


# What is compared. Each gives a number to differentiate, and a value for each module: first as
# read from a result, and then in closed form.


def means(result, modules):
    values = jnp.array([jnp.ravel(getattr(result, "mean", result)[m.name])[-1] for m in modules])
    return values.sum(), values


def limits(modules, p):
    values = np.array([module.limit(p) for module in modules])
    return values.sum(), values


def mean_counts(modules, p):
    chances = [module.counts(p) for module in modules]
    values = np.array([np.dot(range(len(chance)), chance) for chance in chances])
    return values.sum(), values


def noises(result, modules):
    variances = jnp.array([jnp.ravel(result.variance[m.name])[-1] for m in modules])
    values = jnp.append(means(result, modules)[1], MANY * variances)
    return values.sum(), values


def linear_noises(modules, p):
    values = np.append(limits(modules, p)[1], [module.variance(p) for module in modules])
    return values.sum(), values


def extinction(result, modules):
    return result.probability, result.probability[None]


def chance_of_extinction(modules, p):
    chance = np.prod([module.counts(p)[0] for module in modules])
    return chance, chance[None]


def filtered(result, modules):
    return result.log_likelihood, means(result, modules)[1]


FINE_SD, COARSE_SD = 0.01, 1.0


def datum(module):
    """One measurement, near what is expected."""
    return module.limit({**RATES, **TIMES, "edge": CLEAR}) + FINE_SD


def kalman(modules, p, noisy=True):
    mean, y = limits(modules, p)[1], np.array(list(map(datum, modules)))
    variance = np.array([module.variance(p) / MANY if noisy else 0.0 for module in modules])
    total = variance + FINE_SD**2
    return stats.norm.logpdf(y, mean, total**0.5).sum(), mean + variance / total * (y - mean)


def bayes(modules, p):
    priors = [module.counts(p) for module in modules]
    joints = [prior * stats.norm.pdf(1.0, range(len(prior)), COARSE_SD) for prior in priors]
    posterior_means = [np.average(range(len(joint)), weights=joint) for joint in joints]
    return np.log(list(map(np.sum, joints))).sum(), np.array(posterior_means)


def filter_by(method, exact=False, **options):
    def run(net, modules, key, earlier):
        seen = mk.Observation([m.name for m in modules], sd=COARSE_SD if exact else FINE_SD)
        data = mk.Data(TS, {m.name: [1.0 if exact or not m.limit else datum(m)] for m in modules})
        substeps = earlier and earlier.substeps
        return mk.run_filter(net, seen, data, method=method, key=key, substeps=substeps, **options)

    return run


def rare_by(method, **options):
    def run(net, modules, key, earlier):
        condition = " + ".join(module.name for module in modules) + " <= 0"
        chosen = earlier.choice if earlier else method
        return mk.rare_event(net, condition, t_max=T, key=key, method=chosen, **options)

    return run


class Row(NamedTuple):
    """A method: `run(net, modules, key, earlier result)`, what to read, and what that should be.

    It may be off by `rtol` and, if it is `sampled`, by the scatter of its replicates.
    """

    family: features.Family
    run: Callable
    read: Callable = means
    exact: Callable = limits
    rtol: float = 1e-6
    values: dict = {}  # noqa: RUF012
    fast: bool = False
    sampled: bool = False


GAUSSIAN = {"volume": MANY, "edge": CLEAR}
ROWS = {
    "ode": Row(features.RATE_EQUATIONS, lambda net, *_: mk.ode(net, TS)),
    "lna in time": Row(
        features.LINEAR_NOISE,
        lambda net, *_: mk.lna(net, TS),
        noises,
        linear_noises,
        values=GAUSSIAN,
    ),
    "sslna in time": Row(
        features.LINEAR_NOISE,
        lambda net, *_: mk.sslna(net, TS, fast="Z"),
        noises,
        linear_noises,
        values=GAUSSIAN,
        fast=True,
    ),
    "simulate": Row(
        features.SIMULATION,
        lambda net, _, key, __: mk.simulate(net, TS, key=key, n=8000),
        exact=mean_counts,
        sampled=True,
    ),
    "master equation in time": Row(
        features.MASTER_EQUATION,
        lambda net, _, __, earlier: mk.master_equation(net, TS, states=earlier and earlier.states),
        exact=mean_counts,
    ),
    "solved rare event": Row(
        features.RARE_EVENTS, rare_by(None), extinction, chance_of_extinction, 1e-5
    ),
    "sampled rare event": Row(
        features.RARE_EVENTS,
        rare_by(mk.Exact(), n=8000),
        extinction,
        chance_of_extinction,
        sampled=True,
    ),
    "jump filter": Row(
        features.JUMP_FILTER,
        filter_by(mk.JumpFilter(particles=8000), True),
        filtered,
        bayes,
        sampled=True,
    ),
    "EKF": Row(features.GAUSSIAN_FILTERS, filter_by(mk.EKF()), filtered, kalman, 1e-2, GAUSSIAN),
    "UKF": Row(features.GAUSSIAN_FILTERS, filter_by(mk.UKF()), filtered, kalman, 1e-2, GAUSSIAN),
    "RBPF": Row(
        features.GAUSSIAN_FILTERS,
        filter_by(mk.RBPF(particles=200)),
        filtered,
        kalman,
        1e-2,
        GAUSSIAN,
        sampled=True,
    ),
    "EKF without noise": Row(
        features.ADDED_NOISE_FILTERS,
        filter_by(mk.EKF(), process_noise=0.0),
        filtered,
        lambda modules, p: kalman(modules, p, noisy=False),
        1e-2,
        GAUSSIAN,
    ),
    "steady state": Row(features.STEADY_STATE, lambda net, *_: mk.steady_state(net)),
    "stationary lna": Row(
        features.STATIONARY_LINEAR_NOISE,
        lambda net, *_: mk.lna(net),
        noises,
        linear_noises,
        values=GAUSSIAN,
    ),
    "stationary master equation": Row(
        features.STATIONARY_COUNTS,
        lambda net, _, __, earlier: mk.master_equation(net, states=earlier and earlier.states),
        exact=mean_counts,
    ),
    "stationary simulation": Row(
        features.STATIONARY_COUNTS,
        lambda net, _, key, __: mk.stationary(net, key=key, n=256, timing=(10.0, 20.0)),
        exact=mean_counts,
        sampled=True,
    ),
}
REPLICATES = 16


def modules_for(family):
    return ALONG_TIME if Feature.TIMED_EVENTS in family.takes else STATIONARY


def closed_form(row, modules, p, names):
    """The number, its derivatives by central differences, and the values, in one array."""
    number, values = row.exact(modules, p)
    slopes = [
        np.subtract(*(row.exact(modules, p | {k: p[k] + h})[0] for h in (1e-6, -1e-6))) / 2e-6
        for k in names
    ]
    return np.array([number, *slopes, *values])


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled_in_ci(ROWS, "simulate", "EKF", "stationary lna"))
def test_what_a_method_takes_is_right_in_value_and_gradient_plain_and_transformed(name):
    row, sampled = ROWS[name], ROWS[name].sampled
    modules = [module for x, module in modules_for(row.family).items() if x in row.family.takes]
    if row.exact in (mean_counts, bayes, chance_of_extinction):
        # What has no counts is held to its closed form in the method's own tests.
        modules = [module for module in modules if module.counts]
    if name == "solved rare event":
        solvable = [x for k, x in ALONG_TIME.items() if k in features.MASTER_EQUATION.takes]
        modules = [module for module in modules if module in solvable]
    net = network(modules, *[FAST] * row.fast, **row.values)
    # The score of a jump process says nothing of the time of a switch.
    by_firings = sampled and row.family is not features.GAUSSIAN_FILTERS
    names = [k for k in net.parameters if k in RATES or (k in TIMES and not by_firings)]
    nominal = {**RATES, **TIMES, "edge": 1.5, **row.values}
    points = [nominal, nominal | {k: 1.01 * nominal[k] for k in names}]

    def answer(vector, key, earlier):
        def read(vector):
            changed = net.set(dict(zip(names, vector, strict=True)))
            return row.read(row.run(changed, modules, key, earlier), modules)

        (number, values), slopes = jax.value_and_grad(read, has_aux=True)(vector)
        return jnp.concatenate([number[None], slopes, values])

    vectors = np.array([[p[k] for k in names] for p in points])
    expected = np.array([closed_form(row, modules, p, names) for p in points])
    result = row.run(net, modules, KEY, None)
    number, values = row.read(result, modules)
    plain = answer(vectors[0], KEY, None)
    copies = REPLICATES if sampled else 1
    keys = jax.random.split(jax.random.key(1), 2 * copies)
    batch = jax.jit(jax.vmap(lambda *member: answer(*member, result)))
    transformed = batch(np.repeat(vectors, copies, axis=0), keys).reshape(2, copies, -1)

    direct = np.concatenate([[number], plain[1 : 1 + len(names)], values])
    if sampled:
        scatter, bias = transformed.std(axis=1, ddof=1), row.rtol * np.abs(expected) / 5
        for found in (direct, plain):
            assert_within(found, scatter[0] + bias[0], expected[0], sigmas=5, precision=0.2)
        assert_within(transformed.mean(axis=1), scatter / copies**0.5 + bias, expected, sigmas=5)
    else:
        for found, wanted in (
            (direct, expected[0]),
            (plain, expected[0]),
            (transformed[:, 0], expected),
        ):
            np.testing.assert_allclose(found, wanted, row.rtol)


def likelihood_by(method):
    seen, data = mk.Observation("Z", sd=1.0), mk.Data(TS, {"Z": [1.0]})
    return lambda net, *_: mk.likelihood(net, seen, data, method=method)({})


# These share their family's engine with a row above, so only their refusals are tested here.
FURTHER = {
    "hlna": Row(features.LINEAR_NOISE, lambda net, *_: mk.hlna(net, TS, fast="Z")),
    "pahlajani": Row(features.LINEAR_NOISE, lambda net, *_: mk.pahlajani(net, TS, fast="Z")),
    "stationary sslna": Row(
        features.STATIONARY_LINEAR_NOISE, lambda net, *_: mk.sslna(net, fast="Z")
    ),
    "steady states": Row(features.STEADY_STATE, lambda net, *_: mk.steady_states(net)),
    "trajectory": Row(features.SIMULATION, lambda net, *_: mk.trajectory(net, t_max=T, key=KEY)),
    "first passage": Row(
        features.SIMULATION, lambda net, *_: mk.first_passage(net, "Z > 9", t_max=T, key=KEY, n=2)
    ),
    "tau-leaping": Row(
        features.TAU_LEAPING, lambda net, *_: mk.simulate(net, TS, key=KEY, method=mk.TauLeap())
    ),
    "Langevin": Row(
        features.LANGEVIN, lambda net, *_: mk.simulate(net, TS, key=KEY, method=mk.Langevin())
    ),
    "guided wSSA": Row(features.GUIDED_WSSA, rare_by(mk.GuidedWSSA())),
    "rate-equation likelihood": Row(features.RATE_EQUATIONS, likelihood_by(mk.RateEquations())),
    "LNA likelihood": Row(features.LINEAR_NOISE, likelihood_by(mk.LNA())),
    "master-equation likelihood": Row(features.MASTER_EQUATION, likelihood_by(mk.MasterEquation())),
    "EKF likelihood": Row(features.GAUSSIAN_FILTERS, likelihood_by(mk.EKF())),
}
# Where a module has two features, the refusal may name either.
ALSO = {
    Feature.EXACT_COUNTS: Feature.STATE_EVENTS,
    Feature.RANDOM_PARAMETERS: Feature.TIMED_EVENTS,
    Feature.AGEING: Feature.FIXED_CYCLES,
    Feature.DRAWS: Feature.TIMED_EVENTS,
}


@pytest.mark.parametrize("name", ROWS | FURTHER)
def test_what_a_method_does_not_take_is_refused_with_the_feature_and_the_methods_that_do(name):
    family, run = (ROWS | FURTHER)[name][:2]
    for feature in set(Feature) - family.takes:
        module = (ALONG_TIME | REAL_CELLS)[feature]
        with pytest.raises(mk.ModelError) as refusal:
            run(network([module], FAST), [module], KEY, None)
        message = str(refusal.value)
        named = [x for x in (feature, ALSO.get(feature)) if x and f"take {x.value}:" in message]
        assert named, message
        offered = [x for x in features.FAMILIES if x.calls[0] in message.rpartition("use ")[2]]
        assert offered, message
        assert all(feature in other.takes for other in offered)


@pytest.mark.parametrize(
    ("lines", "place"),
    [
        ("V' = 1 - V", "a rate rule changes V"),
        ("V := 1 + t; unit P: relative_volume = V", "the compartment V of P changes size"),
        ("burst: 0 => (M) P, M", "the stoichiometry of P in burst is computed"),
        ("M => P, M - P, net", "is a net rate"),
        ("when t >= 1, delay = 1: M = 0", "has a delay"),
        ("when t >= 1, priority = M: M = 0", "has a computed priority"),
        ("when t >= 1, priority = 1: M = 0; when t >= 1, priority = 1: M = 9", "equal priorities"),
        ("volume = ?", "the volume is not known"),
    ],
)
def test_every_method_s_refusal_names_the_place(lines, place):
    net, observed = parse(f"{BASE}{FAST}; {lines}"), [Module("", "P")]
    for row in (ROWS | FURTHER).values():
        # A stationary method refuses such events before it compares their priorities.
        stationary = Feature.TIMED_EVENTS not in row.family.takes
        taken = all(x.feature in row.family.takes for x in features.features_of(net.structure))
        if taken or Feature.NET_RATES in row.family.takes or (stationary and "equal" in place):
            continue
        with pytest.raises(mk.ModelError, match=place):
            row.run(net, observed, KEY, None)


def test_a_counter_of_timed_doses_is_random_only_if_its_start_is():
    from numpyro import distributions

    net = parse("A -> 0, 1; species Doses; when t >= Doses: A = A + 1, Doses = Doses + 1")
    kept = np.exp(-np.array([0.5, 1.5]))
    noise = mk.lna(net, [1.5])
    np.testing.assert_allclose(noise.mean["A"], kept.sum(), 1e-6)
    np.testing.assert_allclose(noise.variance["A"], np.sum(kept * (1 - kept)), 1e-6)
    with pytest.raises(mk.ModelError, match="fires at a random time"):
        mk.lna(net, [1.5], start={"Doses": distributions.Poisson(1.0)})


def test_the_manual_shows_the_table():
    page = Path(__file__).parents[2] / "docs/methods.md"
    assert features.markdown_table() in page.read_text(), "run `make features`"


def test_a_volume_ends_its_refusal_and_nothing_else_does():
    net = parse(BASE + "volume = ?")
    assert net.set(M="2 * k1").structure.uncounted
    assert not net.set(volume=10).structure.uncounted

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.signal
from helpers import KEY, assert_within, parse

import mesokin as mk
from mesokin.__main__ import main
from mesokin.results.oscillation import oscillation

BRUSSELATOR = parse("0 -> X, 1; X -> Y, b; 2 X + Y -> 3 X, 1; X -> 0, 1; b = 3")
PERIOD, VARIANCE = 7.1569199, 101.71278
exhaustive = pytest.mark.exhaustive
close = np.testing.assert_allclose


def variance(cycle):
    return (cycle.period * cycle.period_cv) ** 2


def circle(**values):
    """r' = r (1 - r²) and θ' = w - c r² about (5, 5), with a diffusion of 40 in each species.

    Its phase is θ - c ln r, so that all about it has a closed form.
    """
    text = """x := X - 5; y := Y - 5; s := x^2 + y^2
    f := (1 - s) * x - (w - c * s) * y; g := (1 - s) * y + (w - c * s) * x
    0 => X, 20 + f / 2; X => 0, 20 - f / 2; 0 => Y, 20 + g / 2; Y => 0, 20 - g / 2
    w = 3; c = 1; X = 5; Y = 5; volume = 1000"""
    return parse(text).set(values)


@pytest.mark.slow
def test_the_brusselator_from_its_hopf_point_to_relaxation():
    cycle = mk.limit_cycle(BRUSSELATOR.set(volume=100))
    close(cycle.period, PERIOD, 1e-8)
    close(100 * variance(cycle), VARIANCE, 1e-6)
    assert "period_cv" in repr(cycle)
    # It starts on the unstable state. A deviation from a small orbit fades at the rate b - 2.
    small = mk.limit_cycle(BRUSSELATOR.set(b=2.001, X=1, Y=2.001))
    close(small.period, 2 * np.pi, 1e-4)
    close(np.log(small.multiplier), -2e-3 * np.pi, 2e-3)
    # Y builds up at the rate 1 to about b² / 4, and then fires.
    close(mk.limit_cycle(BRUSSELATOR.set(b=100)).period, 2500, 0.03)
    for b in (0.5, 1.9, 1.999):
        with pytest.raises(mk.SolveError, match=r"settle at a steady state.*only noise sustains"):
            mk.limit_cycle(BRUSSELATOR.set(b=b))


@pytest.mark.slow
@exhaustive
def test_the_derivatives_of_the_brusselator():
    def logarithms(b):
        cycle = mk.limit_cycle(BRUSSELATOR.set(b=b))
        return jnp.log(jnp.array([cycle.period, variance(cycle)]))

    close(3 * jax.jacrev(logarithms)(3.0), [0.60157, 1.58487], atol=1e-5)


@pytest.mark.slow
@exhaustive
def test_a_circle_with_shear_in_closed_form():
    cycle = mk.limit_cycle(circle(), points=41)
    angles = 2 * np.pi * cycle.phases
    close([cycle.period, cycle.multiplier], [np.pi, np.exp(-2 * np.pi)], 1e-7, 1e-8)
    close(variance(cycle), np.pi * 40 * (1 + 1) / 2**2 / 1000, 1e-6)
    close([cycle["x"], cycle["y"]], [np.cos(angles), np.sin(angles)], atol=1e-6)
    close(cycle.phase_response["X"], -(np.sin(angles) + np.cos(angles)) / 2, atol=1e-6)
    close(cycle.sources().parts, np.full(4, variance(cycle) / 4), 1e-5)
    assert cycle.to_dataframe().index[-1] == cycle.period
    assert cycle.plot("X").get_xlabel() == "time"
    assert cycle.phase_response.plot().get_xlabel() == "phase"
    plt.close("all")


@pytest.mark.slow
@exhaustive
def test_the_orbit_and_the_phase_response_have_derivatives():
    def read(c):
        cycle = mk.limit_cycle(circle(c=c), points=5)
        return jnp.stack([cycle["X"], cycle.phase_response["X"]])

    angles = np.linspace(0, 2 * np.pi, 5)
    # The orbit stays as it is, and the response is -(sin θ + c cos θ) / (3 - c).
    expected = [0 * angles, -(np.sin(angles) + 3 * np.cos(angles)) / 4]
    close(jax.jacfwd(read)(1.0), expected, atol=1e-5)


@pytest.mark.slow
@exhaustive
def test_batches_failed_members_and_second_derivatives():
    def period(b):
        return mk.limit_cycle(BRUSSELATOR.set(b=b)).period

    batch = jax.jit(jax.vmap(lambda b: mk.limit_cycle(BRUSSELATOR.set(b=b))))(
        np.array([3.0, 1, -1])
    )
    assert batch.status.tolist() == [0, mk.Status.NO_OSCILLATION, mk.Status.INVALID_VALUES]
    close(variance(batch), [VARIANCE, np.nan, np.nan], 1e-6)
    assert np.isnan(batch["X"][1:]).all()
    assert "2 failed" in repr(batch)
    slope = jax.grad(period)
    assert np.isnan(slope(1.0))
    close(jax.grad(slope)(3.0), (slope(3.001) - slope(2.999)) / 0.002, 1e-4)


@pytest.mark.slow
@exhaustive
def test_a_stiff_oscillator_with_conserved_genes():
    net = mk.load(Path(__file__).parents[2] / "benchmarks/networks/vilar.crn")
    cycle = mk.limit_cycle(net)
    # By SciPy's LSODA and the adjoint equation, in benchmarks/oscillators.py.
    close([cycle.period, cycle.period_cv], [25.557818, 0.1631807], 2e-6)
    close(cycle["Da"] + cycle["Dpa"], 1)
    assert not cycle.phase_response["Da"].any()
    # A total is a parameter too.
    periods = [mk.limit_cycle(net.set(Da=x)).period for x in (0.999, 1.001)]
    slope = jax.grad(lambda x: mk.limit_cycle(net.set(Da=x)).period)(1.0)
    close(slope, np.diff(periods)[0] / 0.002, 1e-4)


@pytest.mark.slow
@exhaustive
def test_a_symmetric_start_a_counter_and_a_species_that_nothing_changes():
    ring = "; ".join(f"0 => {a}, 10 / (1 + {b}^3) + D; {a} -> 0, 1" for a, b in ("AB", "BC", "CA"))
    net = parse(f"{ring}; A -> A + Count, 1; D -> 0, off; off = 0; D = 0.01")
    cycle = mk.limit_cycle(net)
    course = mk.ode(net.set(A=1), 200 + np.array([0, cycle.period / 3, cycle.period]), rtol=1e-10)
    close(course["A"][2], course["A"][0], 1e-6)
    close(np.sort([course[k][1] for k in "ABC"]), np.sort([course[k][0] for k in "ABC"]), 1e-6)
    assert "only accumulate: Count" in repr(cycle)


@pytest.mark.slow
@exhaustive
def test_a_gamma_delay_is_its_stages_and_a_burst_adds_its_variance():
    law = "400 / (1 + (X / 100)^8)"
    delayed = parse(f"0 => 0, {law}, then 0 -> geometric(2) X after gamma(2, 0.5); X -> 0, 1")
    stages = f"0 => A, {law}; A -> B, 2; B -> C, 2; C -> D, 2; X -> 0, 1"
    cycle, chain = mk.limit_cycle(delayed), mk.limit_cycle(parse(f"{stages}; D -> 2 X, 2"))
    close(cycle.period, chain.period, 1e-7)
    # The variance of a geometric burst is 6.
    added = np.mean((6 * 2 * chain["D"] * chain.phase_response["X"] ** 2)[:-1]) * chain.period
    close(variance(cycle), variance(chain) + added, 1e-5)


@pytest.mark.slow
@exhaustive
def test_doubled_periods_chaos_and_neutral_orbits():
    net = parse("x' = -y - z; y' = x + 0.1 * y; z' = 0.1 + z * (x - c); x = 1; y = 1; z = 1; c = 4")
    for c, loops in {4: 1, 5.3: 1, 6: 2, 8.5: 4, 12: 3}.items():
        cycle = mk.limit_cycle(net.set(c=c))
        assert round(float(cycle.period) / 6.05) == loops
    assert "No period_cv: a rate rule" in repr(cycle)
    predation = parse("X -> 2 X, 1; X + Y -> 2 Y, 1; Y -> 0, 1; X = 2; Y = 1")
    for other in (net.set(c=18), predation):
        with pytest.raises(mk.SolveError, match="chaotic, have a family of neutral orbits"):
            mk.limit_cycle(other)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize(("number", "period"), [(73, 23.85), (21, 24.13)])
def test_circadian_clocks_from_biomodels(number, period, data_dir):
    net = mk.load(data_dir / f"biomodels/BIOMD{number:010}.xml", volume=1000)
    cycle = mk.limit_cycle(net)
    course = mk.ode(net, np.array([2000, 2000 + cycle.period]), rtol=1e-10).values.array
    close(cycle.period, period, 1e-3)
    close(course[1], course[0], 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 -> X, 1; X -> 0, 1", "cannot oscillate"),
        (
            "0 => 0, 9 / (1 + X^4), then 0 -> X after 2; X -> 0, 1",
            r"gamma, or use simulate\(\.\.\.\)",
        ),
        ("0 -> X, 1 + sin(t); X -> 0, 1", r"depends on the time.*: use simulate\(\.\.\.\)"),
        ("0 -> X, k; X -> 0, 1; k ~ gamma(1, 0.1)", "give it one value"),
    ],
)
def test_what_has_no_limit_cycle_is_refused_by_name(text, message):
    with pytest.raises(mk.MesokinError, match=message):
        mk.limit_cycle(parse(text))


TS = np.arange(4000) / 40


def counted(paths, levels=None):
    return oscillation(TS, paths, jnp.array(0), "X", levels)


def wandering(seed, cv=0.05, pace=1.0, jitter=0.0):
    """Sine waves whose phase diffuses, and also strays by a `jitter` that fades in a turn."""
    kicks, strays = np.random.default_rng(seed).normal(size=(2, 32, len(TS))) / np.sqrt(40)
    phase = pace * TS + cv * kicks.cumsum(axis=1)
    phase += jitter * scipy.signal.lfilter([2**0.5], [1, -0.975], strays)
    return np.sin(2 * np.pi * phase)


def test_counted_turns_give_the_diffusion_of_the_phase_with_right_errors():
    found = [counted(wandering(seed, jitter=0.05)) for seed in range(40)]
    values = np.array([(x.period, x.period_cv) for x in found])
    scatter = values.std(axis=0, ddof=1)
    assert_within(values.mean(axis=0), scatter / np.sqrt(40), [1, 0.05])
    # The scatter of 40 values is known to 11%.
    close(np.mean([x.stderr for x in found], axis=0), scatter, 0.35)
    # Single turns would overstate it.
    assert np.nanstd(found[0].durations) > 0.065
    assert "period_cv" in repr(found[0])
    assert found[0].plot().get_xlabel() == "time of one turn"
    plt.close("all")


def test_runs_whose_turns_would_mislead_are_refused():
    rng = np.random.default_rng(0)
    stopping = wandering(0) * ((np.arange(32) > 0)[:, None] | (TS < 3))
    faults = {
        "without a rhythm": scipy.signal.lfilter([1], [1, -0.9], rng.normal(size=stopping.shape)),
        "stops oscillating": stopping,
        "too far apart": wandering(0, pace=7.0),
        "differ in their periods": wandering(0, pace=rng.normal(1, 0.05, (32, 1))),
        "remember their start": wandering(0, pace=1 + TS / 5000),
    }
    for message, paths in faults.items():
        with pytest.raises(mk.SolveError, match=message):
            counted(paths)
    with pytest.raises(mk.ModelError, match="a lower and a higher"):
        counted(stopping, levels=(1, 0))
    with pytest.raises(mk.ModelError, match="evenly spaced"):
        oscillation(TS**2, stopping, jnp.array(0), "X", None)


@pytest.mark.slow
def test_exact_runs_agree_with_the_limit_cycle_where_noise_is_weak():
    runs = mk.simulate(BRUSSELATOR.set(X=1, Y=1, volume=1000), 4 * TS, key=KEY, n=32)
    turns = runs.oscillation("X")
    assert_within(turns.period, turns.stderr.period, PERIOD, precision=0.002)
    assert_within(
        turns.period_cv, turns.stderr.period_cv, np.sqrt(VARIANCE / 1000) / PERIOD, 4, 0.06
    )
    # The rate equations settle here, in swings of the period 2π / 0.9987.
    runs = mk.simulate(BRUSSELATOR.set(X=1, Y=2, b=1.9, volume=1000), 4 * TS, key=KEY, n=32)
    close(runs.oscillation("X").period, 2 * np.pi, 0.03)


@pytest.mark.slow
@exhaustive
def test_one_molecule_round_a_ring_under_jit():
    ring = "; ".join(f"S{i} -> S{(i + 1) % 16}, k" for i in range(16))
    net = parse(f"{ring}; S0 = 1; k = 16; on := {' + '.join(f'S{i}' for i in range(8))}")

    def turns(k):
        return mk.simulate(net.set(k=k), TS, key=KEY, n=64).oscillation("on", levels=(0.2, 0.8))

    found = jax.jit(turns)(16.0)
    assert_within([found.period, found.period_cv], found.stderr, [1, 0.25], precision=0.01)
    with pytest.raises(mk.ModelError, match="no derivative"):
        jax.grad(lambda k: turns(k).period)(16.0)


@pytest.mark.slow
@exhaustive
def test_the_command_reports_an_oscillator(capsys, tmp_path):
    path, figure = tmp_path / "clock.crn", tmp_path / "clock.png"
    mk.save(BRUSSELATOR.set(X=1, Y=1, volume=500), path)
    assert main([str(path), "--runs", "16", "--figure", str(figure)]) == 0
    output = capsys.readouterr().out
    lines = [line.split() for line in output.splitlines()]
    period, cv = ([float(x) for x in line[1:] if x != "±"] for line in lines[4:6])
    close([period[0], cv[0]], [PERIOD, np.sqrt(VARIANCE / 500) / PERIOD], 1e-6)
    assert_within([period[1], cv[1]], [period[2], cv[2]], [period[0], cv[0]])
    assert "b +0.60" in output
    assert figure.read_bytes().startswith(b"\x89PNG")

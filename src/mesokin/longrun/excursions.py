"""What long runs may have missed: other stable states, and all that follows a rare firing.

The scatter between runs says nothing of a state that few or none of them visited. So further runs
start there. Either they come back, and the size of their excursions sets a floor under the standard
errors, or they do not, and the long runs are not stationary.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mesokin.deterministic.steady.multistability import States
from mesokin.network.influence import changed_species, read_species
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network, kinetics_of
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import jit
from mesokin.numerics.lattice import nearest_count
from mesokin.results.ensemble import Ensemble
from mesokin.results.stationary import Stationary
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.simulate import simulate

# Fewer firings or sightings than this, in all runs together, leave their scatter unreliable.
SELDOM = 50
_RUNS = 256
# A rare firing can open the way for another, which is followed in turn to this depth.
_DEPTH = 12
# As fractions of the time followed: close together at first, so that brief states are seen.
_TIMES = np.sort([0.0, *np.geomspace(1e-9, 0.5, 127), *np.linspace(0, 1, 129)[1:]])
_WEIGHTS = np.convolve(np.diff(_TIMES), [0.5, 0.5])
_LATE = np.searchsorted(_TIMES, [0.75, 1.0])
# A mean this many standard errors from the long runs' has not come back.
_APART = 5.0


class Departure(NamedTuple):
    """States that the runs seldom reach, and how often all of them together do.

    Attributes:
        reaction: The reaction whose firing leads there, or None for a stable state.
        counts: The states to start from, all equally likely.
    """

    reaction: int | None
    counts: Float[np.ndarray, "states species"]
    arrivals: float


class Findings(NamedTuple):
    """The least sampling variances of the mean and the variance, and what did not come back."""

    floor: Float[np.ndarray, "2 names"]
    stuck: Departure | None


def follow_excursions(
    net: Network, sampled: Stationary, states: States, key: PRNGKeyArray, method: Simulator | None
) -> Findings:
    """Start runs in the stable `states` and after each rare firing, and see where they go."""
    kinetics, rng = kinetics_of(net), np.random.default_rng(np.asarray(jax.random.key_data(key)))
    burn_in, duration = sampled.timing
    span, floor = burn_in + duration / 2, np.zeros((2, len(sampled.mean)))
    counts = np.asarray(molecules(kinetics, sampled.runs))
    exposure = np.full(counts.shape[:2], duration / counts.shape[1])
    firings = np.asarray(expected_firings(kinetics, counts, exposure)).sum(axis=0)
    unseen = _seldom_seen(net, counts)
    changes = changed_species(net.structure)
    waiting = (firings < SELDOM) | changes[:, unseen].any(axis=1)
    waiting &= changes[:, [net.structure.index[k] for k in sampled.species]].any(axis=1)

    # A state that no run reached may still be reached about once in as many runs.
    departures = [Departure(None, whole_counts(net, levels)[None], 1.0) for levels in states]
    for depth in range(_DEPTH):
        departures += _firings(kinetics, counts, exposure, waiting, rng)
        if not departures:
            break
        waiting[[d.reaction for d in departures if d.reaction is not None]] = False
        which = np.resize(rng.permutation(len(departures)), _RUNS)
        starts = np.array([rng.choice(departures[i].counts) for i in which])
        runs = _from_counts(net, sampled, starts, span, jax.random.fold_in(key, depth), method)
        counts = np.asarray(molecules(kinetics, runs))
        for i in np.unique(which):
            if not _came_back(kinetics, sampled, counts[which == i][:, _LATE]):
                return Findings(floor, departures[i])
        # What each run stands for. With more departures than runs, also for those left out.
        share = max(len(departures) / _RUNS, 1.0) / np.bincount(which)[which]
        arrivals = np.array([departures[i].arrivals for i in which])
        floor += _floor(sampled, runs, share * np.clip(arrivals, 1.0, SELDOM))
        # What these runs have often fired is part of their excursions already.
        exposure = np.tile(span * _WEIGHTS, (_RUNS, 1))
        waiting &= np.asarray(expected_firings(kinetics, counts, exposure)).sum(axis=0) < SELDOM / 5
        exposure, departures = exposure * (share * arrivals)[:, None], []
    return Findings(floor, None)


def molecules(kinetics: Kinetics, runs: Ensemble) -> Float[Array, "runs times species"]:
    """The counts of all species, with those that were not kept at their initial values."""
    values, species = lax.stop_gradient(runs._values), kinetics.structure.species
    shape = values.array.shape[:-1]
    columns = [
        values[k] if k in values else jnp.broadcast_to(kinetics.initial[i], shape)
        for i, k in enumerate(species)
    ]
    counts = jnp.stack(columns, axis=-1) * kinetics.molecules_per_unit
    return jnp.where(kinetics.structure.whole, jnp.maximum(counts.round(), 0), counts)


@jit
def expected_firings(
    kinetics: Kinetics, counts: Float[Array, "runs times species"], exposure: Array
) -> Float[Array, "runs reactions"]:
    """The firings to expect in each run, if it spends the time `exposure` in each state."""
    return lax.map(
        lambda x: x[1] @ _propensities(kinetics, x[0]),
        (counts, exposure),
    )


def firings_in(kinetics: Kinetics, runs: Ensemble) -> Float[Array, " reactions"]:
    """The firings to expect between the first and last samples of all runs together."""
    counts, ts = molecules(kinetics, runs), lax.stop_gradient(runs.ts)
    exposure = jnp.full(counts.shape[:2], (ts[-1] - ts[0]) / len(ts))
    if not (assigned := kinetics.structure.assigned):
        return expected_firings(kinetics, counts, exposure).sum(axis=0)
    parameters = jnp.stack([runs.readouts.parameters[name] for name in assigned], axis=-1)
    states = State(ts + 0 * exposure, counts, Regime(Named(assigned, parameters)))
    totals = lax.map(lambda run: jax.vmap(kinetics.propensities)(run).sum(axis=0), states)
    return lax.stop_gradient(totals).sum(axis=0) * exposure[0, 0]


@jit
def _propensities(
    kinetics: Kinetics, counts: Float[Any, "states species"]
) -> Float[Array, "states reactions"]:
    return jax.vmap(lambda own: kinetics.propensities(State.initial(own)))(counts)


def _seldom_seen(net: Network, counts: np.ndarray) -> Bool[np.ndarray, " species"]:
    """The species that nearly always have one and the same count."""
    samples = counts.reshape(-1, len(net.species))
    return np.sum(samples != np.median(samples, axis=0), axis=0) < SELDOM


def _firings(
    kinetics: Kinetics,
    counts: Float[np.ndarray, "runs times species"],
    exposure: Float[np.ndarray, "runs times"],
    waiting: Bool[np.ndarray, " reactions"],
    rng: np.random.Generator,
) -> list[Departure]:
    """A departure for each `waiting` reaction that can fire at some of these states."""
    if not waiting.any():
        return []
    structure, departures = kinetics.structure, []
    by_run = np.asarray(expected_firings(kinetics, counts, exposure))
    for j in np.flatnonzero(waiting).tolist():
        change, arrivals = structure.stoichiometry[:, j], by_run[:, j].sum()
        if arrivals > 0:
            states = []
            for run in rng.choice(len(counts), 16, p=by_run[:, j] / arrivals):
                chances = exposure[run] * np.asarray(_propensities(kinetics, counts[run]))[:, j]
                states.append(rng.choice(counts[run], p=chances / chances.sum()))
            departures.append(Departure(j, _after(kinetics, j, np.array(states)), arrivals))
        elif _may_switch_on(kinetics, j) and (counts[0, -1] + change >= 0).all():
            departures.append(Departure(j, _after(kinetics, j, counts[0, -1:]), 0.0))
    return departures


def _after(
    kinetics: Kinetics, reaction: int, counts: Float[np.ndarray, "states species"]
) -> Float[np.ndarray, "states species"]:
    """After one firing. A burst has its root mean square, since errors go with its square."""
    structure = kinetics.structure
    after = counts + structure.stoichiometry[:, reaction]
    for i, burst in enumerate(structure.bursts):
        for state, row in zip(counts, after, strict=True) if burst.reaction == reaction else ():
            size = kinetics.burst_sizes(State.initial(state / kinetics.volume))[i]
            row[burst.species] += np.ceil(np.sqrt(size.mean**2 + size.variance))
    return after


def _may_switch_on(kinetics: Kinetics, reaction: int) -> bool:
    """Whether a rate of zero may be a step in its law, which the runs did not get to."""
    structure = kinetics.structure
    changing = read_species(structure)[reaction] & changed_species(structure).any(axis=0)
    return reaction in structure.varying and bool(changing.any())


def whole_counts(net: Network, levels: Float[np.ndarray, " species"]) -> np.ndarray:
    """Counts near `levels` that whole firings lead to, so that totals and parities are kept."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    kinetics, jumps = kinetics_of(net), net.structure.directions
    start = np.asarray(kinetics.initial * kinetics.molecules_per_unit)
    start = np.where(net.structure.whole, nearest_count(start), start)
    gap, (size, reactions) = levels * float(kinetics.volume) - start, jumps.shape
    # The unknowns are the firings of each reaction, and each species' distance from its target.
    one, cost = np.eye(size), 1 / np.sqrt(1 + gap + start)
    rows = np.block([[jumps, one], [-jumps, one], [jumps, 0 * one]])
    found = milp(
        np.append(np.zeros(reactions), cost),
        constraints=LinearConstraint(rows, np.concatenate([gap, -gap, -start])),  # pyright: ignore[reportArgumentType]
        integrality=np.append(np.ones(reactions), np.zeros(size)),
        bounds=Bounds(),
        options={"node_limit": 200},
    )
    return start + jumps @ found.x[:reactions].round()


def with_fixed_parameters(net: Network) -> Network:
    """The network with numbers for its derived parameters, which other initial values then keep."""
    derived = [name for name in net.structure.derived if name not in net.structure.index]
    return net.set({name: net[name] for name in derived}) if derived else net


def _from_counts(
    net: Network,
    sampled: Stationary,
    counts: Float[np.ndarray, "runs species"],
    span: float,
    key: PRNGKeyArray,
    method: Simulator | None,
) -> Ensemble:
    values = counts / np.asarray(kinetics_of(net).molecules_per_unit)
    vary, names = dict(zip(net.species, values.T, strict=True)), sampled.mean.names
    fixed = with_fixed_parameters(net)
    return simulate(fixed, span * _TIMES, key=key, n=_RUNS, method=method, vary=vary, keep=names)


def _came_back(
    kinetics: Kinetics, sampled: Stationary, late: Float[np.ndarray, "runs 2 species"]
) -> bool:
    """Whether runs with these counts, late and at their end, could be among the long ones."""
    usual, ends = np.asarray(molecules(kinetics, sampled.runs)), late[:, -1]
    usual = usual.reshape(-1, ends.shape[1])
    low, high = usual.min(axis=0), usual.max(axis=0)
    # An excursion that began by chance does not last from the one time to the other.
    astray = (np.maximum(low - late, late - high) > high - low + 3).all(axis=1)
    spread = np.maximum(usual.var(axis=0), ends.var(axis=0)) * (1 / len(ends) + 1 / sampled.runs.n)
    # A single molecule in a single run is no evidence.
    apart = np.abs(ends.mean(axis=0) - usual.mean(axis=0)) > _APART * spread**0.5 + 1.5 / len(ends)
    return not (apart.any() or astray.any())


def _floor(
    sampled: Stationary, runs: Ensemble, arrivals: Float[np.ndarray, " runs"]
) -> Float[np.ndarray, "2 names"]:
    """The sampling variance that these excursions cause, if each comes so many times by chance."""
    mean, variance = np.asarray(sampled.mean), np.asarray(sampled.variance)
    span, duration, n = float(runs.ts[-1]), sampled.timing.duration, sampled.runs.n

    def deviations(values: Ensemble) -> np.ndarray:
        offsets = np.asarray(values.values) - mean
        return np.stack([offsets, offsets**2 - variance])

    away = deviations(runs)
    excess = span * np.einsum("t,srtn->srn", _WEIGHTS, away)
    # Ordinary noise goes on during an excursion, and the scatter between runs has counted that.
    ordinary = deviations(sampled.runs).mean(axis=2).var(axis=1, keepdims=True) * duration * span
    lasting = np.einsum("r,srn->sn", arrivals, excess**2 - ordinary) / (n * duration) ** 2
    # An excursion that is briefer than the gap between samples counts in full if one falls on it.
    sighting = (
        np.mean(np.abs(away).max(axis=2) ** 2, axis=1) * (2 / (n * len(sampled.runs.ts))) ** 2
    )
    return np.maximum(lasting, 0.0) + sighting

"""Stationary statistics from long runs."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mesokin.deterministic.steady.multistability import (
    States,
    describe_states,
    find_roots,
    is_linear,
    stable_levels,
)
from mesokin.deterministic.steady.state import without_stationary_value
from mesokin.errors import MesokinWarning, ModelError, TooLargeError, UnreliableError, listing
from mesokin.longrun.exact import ExactStationary, solve_if_cheap
from mesokin.longrun.excursions import SELDOM, expected_firings, follow_excursions, molecules
from mesokin.longrun.timing import stationary_timing
from mesokin.network.influence import downstream
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network, kinetics_of
from mesokin.network.subsystem import accumulating, non_accumulating
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import concrete
from mesokin.process import features
from mesokin.process.arguments import as_count, as_key, require_network
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.stationary import Stationary, Timing
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.simulate import simulate

# Several to a relaxation time by default: more would add little, and cost memory.
_SAMPLES = 256
# Runs that have not settled are made this much longer, so often and up to so many firings.
_LONGER, _MOST_EXTENSIONS, _MOST_FIRINGS = 5, 3, 2e9
# Rare excursions matter once they cause this share of a statistic's sampling variance.
_RARE_SHARE = 0.3
# The runs take their keys from the numbers below this one.
_EXCURSIONS_KEY = 2**32 - 1


def stationary(
    net: Network,
    *,
    key: PRNGKeyArray,
    n: int = 256,
    timing: Timing | tuple[float, float] | None = None,
    method: Simulator | None = None,
) -> Stationary:
    """The stationary mean and noise, with standard errors, from `n` long independent runs.

    Further runs start in every other stable state and after every rare firing, and must come to
    agree with them. If they do not, the master equation answers where it is cheap.

    Args:
        net: The network. Runs start from its initial values.
        key: A JAX random key.
        n: The number of runs. Errors fall as 1 / √n.
        timing: `(burn_in, duration)`: how long each run settles, and how long it is then sampled.
            By default `stationary_timing(net)`, which needs concrete values and a steady state,
            or longer if the runs need it.
        method: As in `simulate`.

    Raises:
        UnreliableError: If the runs disagree and the master equation is too large.
    """
    require_network(net)
    features.require(net.structure, features.STATIONARY_COUNTS)
    if timing is None:
        return settled(net, as_key(key), n, stationary_timing(net), method, _MOST_EXTENSIONS)
    return settled(net, as_key(key), n, Timing(*timing), method, None)


def settled(
    net: Network,
    key: PRNGKeyArray,
    n: int,
    timing: Timing,
    method: Simulator | None,
    extensions: int | None,
) -> Stationary:
    """`stationary`, which may lengthen the runs so many times. None if the user timed them."""
    if as_count(n) < 2:
        raise ModelError("standard errors need at least 2 runs")
    sampled = _sample(net, key, n, timing, method)
    if (known := concrete((net, sampled, key))) is None:
        return _checked_in_transform(net.kinetics(), sampled)
    values, seen, key = known
    states = np.zeros((0, len(net.species))) if is_linear(net.structure) else stable_levels(values)
    several = len(states) > 1
    if extensions is None and not several:
        if drifting := seen.drifting:
            message = f"{_unsettled(drifting, timing)}: pass a longer timing="
            warnings.warn(message, MesokinWarning, stacklevel=3)
            return sampled
    elif (unsettled := seen.drifting or _remembering(seen)) or _lingers(values, seen, states):
        doubt = _apart(values, states) if several else _unsettled(unsettled, timing)
        return _resolved(net, sampled, doubt, key, method, extensions)

    elsewhere = states if several else states[~_surrounded(kinetics_of(values), seen, states)]
    found = follow_excursions(
        values, seen, elsewhere, jax.random.fold_in(key, _EXCURSIONS_KEY), method
    )
    if found.stuck is not None:
        if found.stuck.reaction is None:
            doubt = _apart(values, elsewhere)
        else:
            rare = net.structure.reactions[found.stuck.reaction].label
            doubt = f"the runs seldom fire {rare}, and those that do never come back"
        return _resolved(net, sampled, doubt, key, method, extensions)

    sampled = dataclasses.replace(sampled, _floor=jnp.asarray(found.floor))
    scatter = np.array([np.asarray(seen.stderr.mean), np.asarray(seen.stderr.variance)]) ** 2
    if (rarely_seen := (found.floor > _RARE_SHARE * scatter).any(axis=0)).any():
        names = listing(np.array(seen.mean.names)[rarely_seen])
        return _exact(net, sampled, f"rare states decide the noise of {names}") or sampled
    return sampled


def _sample(
    net: Network, key: PRNGKeyArray, n: int, timing: Timing, method: Simulator | None
) -> Stationary:
    structure, ts = net.structure, timing.burn_in + timing.duration * np.linspace(0, 1, _SAMPLES)
    absent = without_stationary_value(structure)
    names = [name for name in structure.outputs if name not in absent]
    runs = simulate(net, ts, key=key, n=n, method=method, keep=names)
    species = (non_accumulating(structure), accumulating(structure))
    return Stationary(runs, tuple(absent.items()), *species, jnp.zeros((2, len(names))))


def _resolved(
    net: Network,
    sampled: Stationary,
    doubt: str,
    key: PRNGKeyArray,
    method: Simulator | None,
    extensions: int | None,
) -> Stationary:
    """In place of runs that cannot be trusted: the exact answer, longer runs, or a refusal."""
    if (solved := _exact(net, sampled, doubt)) is not None:
        return solved
    runs = concrete(sampled.runs)
    assert runs is not None
    if extensions and _LONGER * float(runs.firings.sum()) < _MOST_FIRINGS:
        first, last = float(runs.ts[0]), float(runs.ts[-1])
        longer = Timing(last, _LONGER * (last - first))
        return settled(net, key, runs.n, longer, method, extensions - 1)
    raise UnreliableError(
        f"{doubt}, and the master equation is too large to solve unasked: try master_equation(net) "
        "or a longer timing=, or describe each state by itself with steady_states and simulate"
    )


def _exact(net: Network, sampled: Stationary, reason: str) -> ExactStationary | None:
    try:
        return ExactStationary.instead_of(sampled, solve_if_cheap(net), reason)
    except TooLargeError:
        return None


def _unsettled(names: tuple[str, ...], timing: Timing) -> str:
    after = f"after the burn-in of {float(timing.burn_in):.3g}"
    return f"the runs have not settled: {listing(names)} still depend on the start {after}"


def _apart(net: Network, states: States) -> str:
    where = describe_states(kinetics_of(net), states[np.lexsort(states.T[::-1])])
    if len(states) > 1:
        return f"runs do not mix between the network's {len(states)} stable states, {where}"
    return f"runs from the initial values do not reach the stable state {where}"


def _remembering(sampled: Stationary) -> tuple[str, ...]:
    return tuple(np.array(sampled.species)[np.asarray(_remembers(sampled))].tolist())


@jit
def _remembers(sampled: Stationary) -> Bool[Array, " species"]:
    """Whether each species keeps to a level for too long to have forgotten its start.

    A correlation time τ leaves a share of about 2τ / (2τ + duration) of the variance between the
    runs' own means. Runs that are stuck in different states leave nearly all of it there.
    """
    values, ts = lax.stop_gradient(
        (sampled.runs._values.select(sampled.species).array, sampled.runs.ts)
    )
    between, within = values.mean(axis=1).var(axis=0), values.var(axis=1).mean(axis=0)
    duration = ts[-1] - ts[0]
    longest = jnp.maximum(ts[0], duration / 4) / 1.5
    return between * duration > 2 * longest * within + duration * (1e-9 * values.max((0, 1))) ** 2


@jit
def _nearest(
    counts: Float[Array, "runs times species"],
    centres: Float[Array, "states species"],
    stable: Bool[Array, " states"],
) -> Int[Array, "runs times"]:
    """The stable state that each sample is closest to."""
    weights = 1 / (1 + counts.mean(axis=(0, 1)))

    def of_run(run: Array) -> Array:
        return jnp.argmin(jnp.where(stable, (run[:, None] - centres) ** 2 @ weights, jnp.inf), 1)

    return lax.map(of_run, counts)


def _lingers(net: Network, sampled: Stationary, states: States) -> bool:
    """Whether runs have yet to leave a state that few enter. Too few may do so to show as drift."""
    if len(states) < 2:
        return False
    counts, centres = molecules(kinetics_of(net), sampled.runs), states * float(net.volume)
    nearest = np.asarray(_nearest(counts, centres, np.ones(len(states), bool)))
    inside = nearest[..., None] == np.arange(len(states))
    first, entering = inside[:, 0].sum(axis=0), (inside.any(axis=1) & ~inside[:, 0]).sum(axis=0)
    return bool(np.delete(first > 2 * entering, first.argmax()).any())


def _surrounded(kinetics: Kinetics, sampled: Stationary, states: States) -> np.ndarray:
    """Whether the runs scatter about each state, as they do not if noise keeps them elsewhere."""
    counts, steady = np.asarray(molecules(kinetics, sampled.runs)), states * float(kinetics.volume)
    return np.all(np.abs(counts.mean((0, 1)) - steady) <= counts.std((0, 1)) + 0.5, axis=1)


@jit
def _checked_in_transform(kinetics: Kinetics, sampled: Stationary) -> Stationary:
    """With hidden values no further runs can be chosen, so these must have seen it all."""
    kinetics, structure = lax.stop_gradient(kinetics), kinetics.structure
    counts, ts = molecules(kinetics, sampled.runs), lax.stop_gradient(sampled.runs.ts)
    exposure = jnp.full(counts.shape[:2], (ts[-1] - ts[0]) / len(ts))
    firings = expected_firings(kinetics, counts, exposure).sum(axis=0)
    disturbed = (structure.stoichiometry != 0) @ ((firings > 0) & (firings < SELDOM / 5))
    unknown = jnp.matmul(disturbed, downstream(structure, sampled.mean.names))
    sampled = dataclasses.replace(sampled, _floor=sampled._floor + jnp.where(unknown, jnp.inf, 0.0))
    if is_linear(structure):
        return sampled
    roots = find_roots(kinetics, thorough=False)
    nearest = _nearest(counts, roots.levels * kinetics.volume, roots.stable)
    visitors = jax.vmap(lambda state: jnp.any(nearest == state, axis=1).mean())
    avoided = jnp.any(roots.stable & (visitors(jnp.arange(len(roots.stable))) < 0.25))
    stuck = (roots.stable.sum() > 1) & (avoided | _remembers(sampled).any())
    status = first_failure(sampled.status, (stuck, Status.SEVERAL_STATES))
    runs = dataclasses.replace(blank_unless_ok(sampled.runs, status), status=status)
    return dataclasses.replace(sampled, runs=runs)

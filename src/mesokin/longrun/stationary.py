"""Stationary statistics from long runs."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mesokin.deterministic.steady.multistability import (
    States,
    describe_states,
    find_roots,
    is_linear,
    stable_levels,
)
from mesokin.errors import (
    MesokinWarning,
    ModelError,
    SolveError,
    TooLargeError,
    UnreliableError,
    listing,
)
from mesokin.longrun.exact import ExactStationary, solve_if_cheap
from mesokin.longrun.excursions import SELDOM, firings_in, follow_excursions, molecules
from mesokin.longrun.runs import EXCURSIONS_KEY, LongRuns, has_history, require_no_selection
from mesokin.longrun.stand_in import rival_states, stand_in, start_near
from mesokin.longrun.timing import require_rest, timing_of
from mesokin.network.division import AGE
from mesokin.network.influence import changed_species, downstream
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network, kinetics_of
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import concrete
from mesokin.process.arguments import Sampling, as_count, as_key, as_sampling
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.stationary import PooledStationary, Stationary, Timing
from mesokin.simulation.engine.simulator import Simulator

# Runs that have not settled are made this much longer, so often and up to so many firings.
_LONGER, _MOST_EXTENSIONS, _MOST_FIRINGS = 5, 3, 2e9
# Rare excursions matter once they cause this share of a statistic's sampling variance.
_RARE_SHARE = 0.3
# Two estimates from the same random numbers disagree from so many errors of their difference on.
_APART = 5.0


def stationary(
    net: Network,
    *,
    key: PRNGKeyArray,
    n: int = 256,
    timing: Timing | tuple[float, float] | None = None,
    method: Simulator | None = None,
    sampling: Sampling | None = None,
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
        sampling: `"lineage"` or `"population"`, which cells that divide need.

    Raises:
        UnreliableError: If the runs disagree and the master equation is too large.
    """
    require_rest(net)
    sampling = as_sampling(sampling, net.structure, at_rest=True)
    if sampling == "population":
        require_no_selection(net.structure)
    key, extensions = as_key(key), _MOST_EXTENSIONS if timing is None else None
    timing = timing_of(net, method) if timing is None else Timing(*timing)
    return settled(net, key, n, timing, method, extensions, sampling)


def settled(
    net: Network,
    key: PRNGKeyArray,
    n: int,
    timing: Timing,
    method: Simulator | None,
    extensions: int | None,
    sampling: Sampling = "lineage",
) -> Stationary:
    """`stationary`, which may lengthen the runs so many times. None if the user timed them."""
    if as_count(n) < 2:
        raise ModelError("standard errors need at least 2 runs")
    asked = LongRuns(net, key, as_count(n), method, sampling)
    sampled = asked.sample(timing)
    if (known := concrete((net, sampled, key))) is None:
        plain = stand_in(net, _cycle(sampled)) if has_history(net.structure) else None
        return _checked_in_transform(net.kinetics(), plain and plain.kinetics(), sampled)
    values, seen, key = known
    if has_history(net.structure):
        known = asked._replace(net=values, key=key)
        return _with_history(asked, known, sampled, timing, extensions)
    states = np.zeros((0, len(net.species))) if is_linear(net.structure) else stable_levels(values)
    several = len(states) > 1
    if extensions is None and not several:
        if drifting := seen.drifting:
            message = f"{_unsettled(drifting, timing)}: pass a longer timing="
            warnings.warn(message, MesokinWarning, stacklevel=3)
            return sampled
    elif (unsettled := seen.drifting or _remembering(seen)) or _lingers(values, seen, states):
        doubt = _apart(values, states) if several else _unsettled(unsettled, timing)
        return _resolved(asked, sampled, doubt, extensions)

    elsewhere = states if several else states[~_surrounded(kinetics_of(values), seen, states)]
    found = follow_excursions(
        values, seen, elsewhere, jax.random.fold_in(key, EXCURSIONS_KEY), method
    )
    if found.stuck is not None:
        if found.stuck.reaction is None:
            doubt = _apart(values, elsewhere)
        else:
            rare = net.structure.reactions[found.stuck.reaction].label
            doubt = f"the runs seldom fire {rare}, and those that do never come back"
        return _resolved(asked, sampled, doubt, extensions)

    sampled = dataclasses.replace(sampled, _floor=jnp.asarray(found.floor))
    scatter = np.array([np.asarray(seen.stderr.mean), np.asarray(seen.stderr.variance)]) ** 2
    if (rarely_seen := (found.floor > _RARE_SHARE * scatter).any(axis=0)).any():
        names = listing(np.array(seen.mean.names)[rarely_seen])
        return _exact(asked, sampled, f"rare states decide the noise of {names}") or sampled
    return sampled


def _with_history(
    asked: LongRuns, known: LongRuns, sampled: Stationary, timing: Timing, extensions: int | None
) -> Stationary:
    """The checks of cells that have more to them than their counts, and so cannot be restarted."""
    seen = concrete(sampled)
    assert seen is not None
    cell, states = rival_states(known.net, float(_cycle(seen)))
    several, unsettled = len(states) > 1, seen.drifting or _names(seen, _unforgotten(seen))
    if extensions is None and not several:
        if unsettled:
            message = f"{_unsettled(unsettled, timing)}: pass a longer timing="
            warnings.warn(message, MesokinWarning, stacklevel=4)
    elif unsettled := unsettled or _remembering(seen):
        doubt = _apart(cell, states) if several else _unsettled(unsettled, timing)
        return _resolved(asked, sampled, doubt, extensions)
    for levels in states if several else ():
        if _disagree(seen, known.sample(seen.timing, start_near(known.net, cell, levels))).any():
            return _resolved(asked, sampled, _apart(cell, states), extensions)

    floor = _unknown_errors(kinetics_of(known.net), seen)
    sampled = dataclasses.replace(sampled, _floor=floor)
    if names := _names(seen, np.isinf(floor[0])):
        reason = f"rare states decide the noise of {listing(names)}"
        return _exact(asked, sampled, reason) or sampled
    return sampled


def _resolved(
    asked: LongRuns, sampled: Stationary, doubt: str, extensions: int | None
) -> Stationary:
    """In place of runs that cannot be trusted: the exact answer, longer runs, or a refusal."""
    if (solved := _exact(asked, sampled, doubt)) is not None:
        return solved
    runs = concrete(sampled.runs)
    assert runs is not None
    if extensions and _LONGER * float(runs.firings.sum()) < _MOST_FIRINGS:
        first, last = float(runs.ts[0]), float(runs.ts[-1])
        net, key, n, method, sampling = asked
        longer = Timing(last, _LONGER * (last - first))
        return settled(net, key, n, longer, method, extensions - 1, sampling)
    if has_history(asked.net.structure):
        raise UnreliableError(
            f"{doubt}, and the master equation cannot answer in a few seconds: pass a longer "
            "timing=, or follow the cells from a start of your choice with simulate"
        )
    raise UnreliableError(
        f"{doubt}, and the master equation is too large to solve unasked: try master_equation(net) "
        "or a longer timing=, or describe each state by itself with steady_states and simulate"
    )


def _exact(asked: LongRuns, sampled: Stationary, reason: str) -> ExactStationary | None:
    # The master equation refuses some of these networks, and finds no rest in others.
    expected = (ModelError, SolveError) if has_history(asked.net.structure) else TooLargeError
    try:
        solved = solve_if_cheap(asked.net, sampling=asked.sampling)
    except expected:
        return None
    return ExactStationary.instead_of(sampled, solved, reason)


def _unsettled(names: tuple[str, ...], timing: Timing) -> str:
    after = f"after the burn-in of {float(timing.burn_in):.3g}"
    return f"the runs have not settled: {listing(names)} still depend on the start {after}"


def _apart(net: Network, states: States) -> str:
    where = describe_states(kinetics_of(net), states[np.lexsort(states.T[::-1])])
    if len(states) > 1:
        return f"runs do not mix between the network's {len(states)} stable states, {where}"
    return f"runs from the initial values do not reach the stable state {where}"


def _names(sampled: Stationary, which: Bool[ArrayLike, " names"]) -> tuple[str, ...]:
    return tuple(np.array(sampled.mean.names)[np.asarray(which)].tolist())


def _cycle(sampled: Stationary) -> Float[Array, ""] | float:
    """About how long the cycles were, if there were any."""
    return 2 * lax.stop_gradient(sampled[AGE]) if isinstance(sampled, PooledStationary) else 1.0


@jit
def _disagree(first: Stationary, second: Stationary) -> Bool[Array, " names"]:
    """Whether the mean or variance differs both beyond doubt and by more than its error."""
    first, second = lax.stop_gradient((first, second))
    one, two = (jnp.stack([x.mean.array, x.variance.array]) for x in (first, second))
    gap = jnp.abs(one - two)
    own, other = (jnp.stack(x._influences()) for x in (first, second))
    doubt, error = (jnp.sqrt(jnp.mean(x**2, 1) / (x.shape[1] - 1)) for x in (own - other, own))
    return jnp.any((gap > _APART * doubt) & (gap > error + 1e-9 * jnp.abs(first.mean.array)), 0)


def _unforgotten(sampled: Stationary) -> Bool[ArrayLike, " names"]:
    """Whether growth from before the burn-in would still matter to the weights of a population."""
    hasty = sampled.hasty if isinstance(sampled, PooledStationary) else None
    return np.zeros(len(sampled.mean), bool) if hasty is None else _disagree(sampled, hasty)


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
    if sampled.runs.readouts.structure.varied:
        # Runs rightly have levels of their own, which the change between their halves is free of.
        early, late = (half.mean(axis=1) for half in jnp.split(values, 2, axis=1))
        between = (late - early).var(axis=0) / 4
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
def _unknown_errors(kinetics: Kinetics, sampled: Stationary) -> Float[Array, "2 names"]:
    """The floor under the errors, made infinite for all that a seldom fired reaction affects."""
    structure, firings = kinetics.structure, firings_in(kinetics, sampled.runs)
    fires = np.array([reaction.role is None for reaction in structure.reactions], bool)
    changes = changed_species(structure).T & fires
    disturbed = changes @ ((firings > 0) & (firings < SELDOM / 5))
    unknown = jnp.matmul(disturbed, downstream(structure, sampled.mean.names))
    return sampled._floor + jnp.where(unknown, jnp.inf, 0.0)


@jit
def _checked_in_transform(
    kinetics: Kinetics, plain: Kinetics | None, sampled: Stationary
) -> Stationary:
    """With hidden values no further runs can be chosen, so these must have seen it all.

    Args:
        plain: The network's stand-in, if it needs one.
    """
    kinetics, plain = lax.stop_gradient((kinetics, plain or kinetics))
    sampled = dataclasses.replace(sampled, _floor=_unknown_errors(kinetics, sampled))
    if isinstance(sampled, PooledStationary):
        floor = sampled._floor + jnp.where(_unforgotten(sampled), jnp.inf, 0.0)
        sampled = dataclasses.replace(sampled, _floor=floor)
    if is_linear(plain.structure):
        return sampled
    counts, roots = molecules(kinetics, sampled.runs), find_roots(plain, thorough=False)
    centres = roots.levels[:, : counts.shape[-1]] * kinetics.volume
    nearest = _nearest(counts, centres, roots.stable)
    visitors = jax.vmap(lambda state: jnp.any(nearest == state, axis=1).mean())
    avoided = jnp.any(roots.stable & (visitors(jnp.arange(len(roots.stable))) < 0.25))
    stuck = (roots.stable.sum() > 1) & (avoided | _remembers(sampled).any())
    status = first_failure(sampled.status, (stuck, Status.SEVERAL_STATES))
    runs = dataclasses.replace(blank_unless_ok(sampled.runs, status), status=status)
    return dataclasses.replace(sampled, runs=runs)

"""All the steady states of a network.

Which start leads to which state does not matter here, so the steps need no error control. Half of
the starts take implicit Euler steps of growing length, which lean towards stable states, and half
take Newton's, which find unstable ones as readily. Shapes are fixed, so it works under `jit`.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.deterministic.delays import rest
from mesokin.deterministic.steady.relaxation import EXTINCT, Balance, Levels, is_linear, polish
from mesokin.deterministic.steady.state import (
    as_solution,
    require_stationary,
    steady_levels,
    with_derivative,
)
from mesokin.errors import ModelError, listing
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network, kinetics_of
from mesokin.network.subsystem import Subsystem, non_accumulating, subsystem
from mesokin.numerics.compiled import jit
from mesokin.numerics.linalg import inverse
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.status import Status, raise_if_concrete
from mesokin.results import plots, tables
from mesokin.results.solution import Solution

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Batch = Float[Array, "starts species"]

# Each round's starts lie within this many decades of a point: at first of the initial state, and
# then of points between the states found, where saddles are.
_DECADES = (12.0, 4.0, 1.5, 0.2, 0.0)
_MOST_STEPS, _STEP_GROWTH = 150, 1.5
# The factors by which a level may fall and rise in a step, which keep it positive and in reach.
_FALL, _RISE = 30.0, 8.0
# States closer than this, relative to each level, are the same.
_SAME = 1e-5

States = Float[np.ndarray, "states species"]


class Roots(NamedTuple):
    """Where each start ended. Only the first to reach a steady state has `found` it."""

    levels: Batch
    found: Bool[Array, " starts"]
    stable: Bool[Array, " starts"]


def differ(first: Array | np.ndarray, second: Array | np.ndarray) -> Bool[Array, "*batch species"]:
    """Which species tell two steady states apart."""
    return jnp.abs(first - second) > _SAME * (jnp.abs(first) + jnp.abs(second))


@functools.partial(jit, static_argnames="thorough")
def find_roots(kinetics: Kinetics, *, thorough: bool) -> Roots:
    """The isolated steady states within the totals of the initial values. It has no derivative.

    A search that is not `thorough` has few starts, for use in every member of a batch.
    """
    kinetics = lax.stop_gradient(kinetics)
    if not kinetics.structure.steps:
        moving = subsystem(kinetics.structure, non_accumulating(kinetics.structure))
        return _roots(kinetics, moving, thorough)
    levels, found, _ = _roots(*rest.resting(kinetics), thorough)
    levels = levels[:, : len(kinetics.initial)]

    def is_stable(root: tuple[Levels, Array]) -> Array:
        return lax.cond(root[1], lambda: rest.is_stable(kinetics, root[0]), lambda: root[1])

    return Roots(levels, found, lax.map(is_stable, (levels, found)))


def _roots(kinetics: Kinetics, moving: Subsystem, thorough: bool) -> Roots:
    balance = Balance(kinetics, kinetics.at_start)
    if not moving.rank:
        return Roots(balance.start[None], jnp.array([True]), jnp.array([True]))
    # A step costs the cube of the size, so a large network gets fewer starts.
    starts = int(np.clip(2048 // len(moving.members), 8, 192 if thorough else 16))
    rng, shape = np.random.default_rng(0), (len(_DECADES), starts)
    # All species move together in some starts, and each by itself in others.
    together, alone = rng.uniform(-1, 1, (*shape, 1)), rng.uniform(-1, 1, (*shape, moving.size))
    share = rng.uniform(size=(*shape, 1))
    direction = np.select([share < 0.3, share < 0.6], [together, together + alone / 4], alone)
    factors = 10 ** (np.array(_DECADES)[:, None, None] * direction)
    largest = balance.start.max()
    typical = jnp.where(balance.start > 0, balance.start, jnp.where(largest > 0, largest, 1.0))

    def search(known: Roots, draws: tuple) -> tuple[Roots, None]:
        first, factor, picks, between = draws
        order = jnp.argsort(~known.found)
        ends = known.levels[order[(picks * known.found.sum()).astype(int)]]
        # A species that is extinct in the states found may thrive in another.
        centre = between * ends[0] + (1 - between) * ends[1]
        centre = jnp.where(known.found.any() & (centre > 0), centre, typical)
        begin = jnp.where(moving.mask, centre * factor, balance.start)
        newton = jnp.arange(starts) % 2 == 1
        new = jax.vmap(lambda *x: _converge(moving, balance, typical, *x))(begin, newton)
        place = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return _without_repeats(Roots(*map(place, known, new))), None

    none = jnp.zeros(np.prod(shape), bool)
    draws = (
        rng.uniform(size=(len(_DECADES), 2, starts)),
        np.where(share < 0.6, share / 0.6, alone > 0),
    )
    empty = Roots(jnp.zeros((len(none), moving.size)), none, none)
    return lax.scan(search, empty, (np.arange(0, len(none), starts), factors, *draws))[0]


def _without_repeats(roots: Roots) -> Roots:
    same = ~differ(roots.levels[:, None], roots.levels).any(axis=-1)
    found = roots.found & ~jnp.any(jnp.tril(same, -1) & roots.found, axis=1)
    return Roots(roots.levels, found, roots.stable & found)


def _converge(
    moving: Subsystem, balance: Balance, typical: Levels, levels: Levels, newton: Array
) -> Roots:
    """The steady state that one start leads to. The steps also bring it to the right totals."""
    members, laws = moving.members, moving.laws
    totals, corner = laws @ balance.start[members], jnp.zeros((len(laws),) * 2)

    def advance(state: tuple) -> tuple:
        levels, _, pace, steps = state
        x, jacobian = levels[members], balance.slopes(levels)[np.ix_(members, members)]
        pace = jnp.where(steps == 0, jnp.abs(jacobian).max() * jnp.where(newton, 1e-14, 10.0), pace)
        # The unknowns are relative changes, and one for each total that scales its species.
        top = jnp.hstack([(pace * jnp.eye(len(x)) - jacobian) * x, x[:, None] * laws.T])
        matrix = jnp.vstack([top, jnp.hstack([laws * x, corner])])
        wanted = jnp.concatenate([balance.drift(levels)[members], totals - laws @ x])
        rows = jnp.abs(matrix[:, : len(x)]).max(axis=1)
        change = (inverse(matrix / rows[:, None]) @ (wanted / rows))[: len(x)]
        factor = jnp.ones_like(levels).at[members].set(jnp.clip(1 + change, 1 / _FALL, _RISE))
        levels = jnp.maximum(levels * factor, 1e-150 * moving.mask)
        return levels, factor, pace / _STEP_GROWTH, steps + 1

    def going(state: tuple) -> Array:
        levels, factor, _, steps = state
        moves = (jnp.abs(factor - 1) > 1e-11) & ((levels > 1e-100 * typical) | (factor > 1))
        return moves.any() & (steps < _MOST_STEPS)

    start = (levels, jnp.full_like(levels, 2.0), jnp.zeros(()), jnp.array(0))
    levels, factor, *_ = lax.while_loop(going, advance, start)
    dying = (factor < 1 - 1e-3) | (levels < 1e-100 * typical)
    levels = jnp.where(dying & (levels < EXTINCT * typical), 0.0, levels)

    turnover = balance.turnover(levels)
    balanced = jnp.all((jnp.abs(balance.drift(levels)) <= 1e-9 * turnover)[members])
    excess = jnp.abs(laws @ levels[members] - totals)
    kept = jnp.all(excess <= 1e-9 * np.abs(laws) @ (levels + balance.start)[members])
    polished, status, isolated = polish(moving, balance, levels, levels)
    # Beside a slow enough reaction any state looks balanced, but polishing then moves it.
    found = balanced & kept & isolated & ~differ(polished, levels).any()
    found &= (status == Status.OK) | (status == Status.UNSTABLE)
    return Roots(polished, found, status == Status.OK)


class SteadyState(Solution):
    """One of the steady states of a network.

    Attributes:
        stable: Whether the rate equations return to it after any small push.
    """

    stable: bool = eqx.field(static=True, default=True)

    def _title(self) -> str:
        return f"{'Stable' if self.stable else 'Unstable'} steady state"


class SteadyStates(tuple[SteadyState, ...]):
    """The steady states of a network, in rising order of its first species."""

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each state, with a column `stable`."""
        import pandas as pd

        rows = [{"stable": s.stable} | {k: float(s[k]) for k in s.values} for s in self]
        return tables.keeping_text(pd.DataFrame(rows))

    def __repr__(self) -> str:
        if not self or is_traced(tuple(self)):
            return f"<{len(self)} steady states>"
        table = self.to_dataframe().to_string(float_format="{:.6g}".format, max_cols=12)
        return f"Steady states\n{table}"

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw each state's values, with filled marks if it is stable and open ones if not."""
        ax = plots.axes(ax)
        for number, state in enumerate(self):
            shown = list(plots.chosen(names, state.values.names))
            fill = "full" if state.stable else "none"
            label = f"{number}: {'stable' if state.stable else 'unstable'}"
            marks: dict[str, Any] = {"marker": "o", "fillstyle": fill, "ls": ":", "label": label}
            ax.plot([float(state[k]) for k in shown], shown, **marks | style)
        ax.set(xlabel="steady state")
        ax.legend(frameon=False)
        return ax


def steady_states(net: Network) -> SteadyStates:
    """All the steady states that a search from spread starts finds within the conserved totals.

    ```python
    [(state["P"], state.stable) for state in steady_states(net)]
    ```

    Each can be read like the result of `steady_state`, used as `start=` and differentiated. Their
    number depends on the values, so `jit` and `vmap` are refused.
    """
    require_stationary(net)
    if (known := concrete(net)) is None:
        raise ModelError(
            "the number of steady states depends on the values, which jit and vmap hide: "
            "there use steady_state, from initial values near the state that you want"
        )
    levels, stable = steady_levels_of_all(known)
    ok, states = jnp.int32(Status.OK), []
    for row in np.lexsort(levels.T[::-1]):
        found = with_derivative(net, levels[row], ok) if is_traced(net) else levels[row]
        solution = as_solution(net, found, ok)
        fields = {f.name: getattr(solution, f.name) for f in dataclasses.fields(solution)}
        states.append(SteadyState(**fields, stable=bool(stable[row])))
    return SteadyStates(states)


def steady_levels_of_all(net: Network) -> tuple[States, np.ndarray]:
    """The levels of every steady state found, and which are stable, for concrete values."""
    own, status = map(np.asarray, steady_levels(net))
    if status in (Status.INVALID_VALUES, Status.BAD_DELAY):
        raise_if_concrete(jnp.asarray(status), None)
    settles = status in (Status.OK, Status.NOT_ISOLATED)
    if settles and is_linear(net.structure):
        return own[None], np.array([True])
    levels, found, stable = map(np.asarray, find_roots(kinetics_of(net), thorough=True))
    levels, stable = levels[found], stable[found]
    if (settles or status == Status.UNSTABLE) and np.asarray(differ(levels, own)).any(axis=1).all():
        return np.vstack([own, levels]), np.append(settles, stable)
    return levels, stable


def stable_levels(net: Network) -> States:
    """The levels of the stable states, for concrete values."""
    levels, stable = steady_levels_of_all(net)
    return levels[stable]


def other_stable_levels(kinetics: Kinetics, levels: Float[np.ndarray, " species"]) -> States:
    """The levels of the stable states besides this one, for concrete values."""
    if is_linear(kinetics.structure):
        return np.zeros((0, len(levels)))
    found, _, stable = map(np.asarray, find_roots(kinetics, thorough=True))
    return found[stable & np.asarray(differ(found, levels)).any(axis=1)]


def describe_states(kinetics: Kinetics, states: States) -> str:
    """Steady states for a message, by the species that best tell them apart."""
    values = np.asarray(states) / np.asarray(kinetics.relative_volumes)
    spread = np.ptp(values, axis=0) / np.sqrt(values.max(axis=0) + 1e-300)
    shown = sorted(i for i in np.argsort(-spread)[:3] if spread[i] >= 1e-3 * spread.max())
    species = kinetics.structure.species
    each = (", ".join(f"{species[i]} = {state[i]:.4g}" for i in shown) for state in values)
    return listing((f"({text})" for text in each), 6)

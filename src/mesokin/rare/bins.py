"""The bins of a weighted ensemble: many ways to divide the paths, none of which needs a guide.

One grid over all species would have more bins than there are paths. So the paths are binned several
times over, each time by a few coordinates, and a path that is unusual in any binning is kept.
"""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError
from mesokin.network.expression import Call, Expr, call, is_condition
from mesokin.network.functions import Function
from mesokin.network.state import Regime
from mesokin.network.structure import Structure
from mesokin.rare.target import Clause, clauses_of

Vector = Float[Array, " lanes"]
Label = Int[Array, " lanes"]

# The bins of a binning are hashed to this many places.
_SLOT_BITS = 12
SLOTS = 2**_SLOT_BITS
# Bins to the standard deviation of a Poisson count.
_FINE, _COARSE = 4.0, 1.0
# Bins to a doubling of an assigned parameter are 2 to this power.
_MANTISSA_BITS = 2


def waypoints(structure: Structure) -> tuple[Clause, ...]:
    """The conditions on species at which the dynamics change: triggers, and steps in rate laws.

    A step is approached from either side.
    """
    laws = [structure.rates[j] for j in structure.varying]
    read = structure.reads(laws)
    laws += [formula for name, formula in structure.running.items() if name in read]
    steps = [step for law in laws for step in _conditions_in(law)]
    conditions = [event.condition for event in structure.events]
    conditions += [*steps, *(call("not", step) for step in steps)]

    def on_species(expr: Expr) -> bool:
        read = structure.reads([expr])
        return read.isdisjoint({"t", *structure.inputs}) and not read.isdisjoint(structure.species)

    found = []
    for condition in conditions:
        # One with too many alternatives is left to the bins of its species.
        with contextlib.suppress(ModelError):
            for clause in clauses_of(structure, condition):
                found.append(tuple(bound for bound in clause if on_species(bound.gap)))
    return tuple(dict.fromkeys(filter(None, found)))


def _conditions_in(expr: Expr | Function) -> list[Expr]:
    if not isinstance(expr, Call):
        return []
    return [expr] if is_condition(expr) else [x for arg in expr.args for x in _conditions_in(arg)]


def slots(
    levels: list[Vector], coordinates: list[Vector], events: Regime
) -> Int[Array, "binnings lanes"]:
    """Each lane's bin in each binning, from the clauses' levels and the other `coordinates`.

    Those are the counts and the waypoints' levels. Lanes whose events differ never share a bin.
    """
    parameters = lax.bitcast_convert_type(events.assigned.array, jnp.int64)
    regime = _joint(*events.memory.held, *(parameters >> (52 - _MANTISSA_BITS)))
    nearest = _bin(functools.reduce(jnp.minimum, levels), _COARSE)
    coarse = [_bin(x, _COARSE) for x in coordinates]
    present = _joint(regime, *(x > 0 for x in coordinates))
    labels = [
        *(_joint(regime, _bin(x, _FINE)) for x in (*levels, *coordinates)),
        *(_joint(regime, x, nearest) for x in coarse),
        *(present, _joint(present, nearest), _joint(regime, *coarse)),
    ]
    # Fibonacci hashing keeps neighbouring labels apart.
    scattered = jnp.stack(labels).astype(jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (scattered >> (64 - _SLOT_BITS)).astype(jnp.int16)


def shares(clauses: int, coordinates: int) -> Float[np.ndarray, " binnings"]:
    """How much each binning of `slots` counts: the levels most, and less where there are many."""
    kinds = np.array([clauses, coordinates, coordinates, 3])
    return np.repeat(np.array([2, 1, 1, 1]) / np.sqrt(kinds), kinds)


def copies(
    slots: Int[Array, "binnings lanes"],
    weights: Vector,
    shares: Float[np.ndarray, " binnings"],
    emphasis: Float[Array, "binnings slots"],
    negligible: Float[Array, ""],
) -> Vector:
    """How many copies each lane is to have, on average.

    The occupied bins of a binning get equal parts, and their `emphasis` on top, unless their weight
    is `negligible`. Within a bin the copies go by weight.
    """
    places = slots + SLOTS * jnp.arange(len(slots), dtype=jnp.int32)[:, None]
    in_range = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    totals = jnp.zeros(emphasis.size).at[places].add(weights, **in_range)
    parts = weights / (totals.at[places].get(**in_range) + negligible + 1e-300)
    occupied = parts.sum(axis=1) + 1e-300
    # A binning with many bins needs more paths, but must not take them all.
    even = shares / jnp.sqrt(occupied)
    per_bin = (even / (even @ occupied))[:, None] + emphasis.ravel().at[places].get(**in_range)
    wanted = jnp.sum(parts * per_bin, axis=0)
    return len(weights) * wanted / (wanted.sum() + 1e-300)


def _bin(x: Vector, per_deviation: float) -> Label:
    """Bins that widen with the square root of a count, as its noise does."""
    return (2 * per_deviation * jnp.sqrt(jnp.abs(x))).astype(int)


def _joint(first: Array, *others: Array) -> Label:
    """One label for each combination of these, but for a few that coincide."""
    return functools.reduce(lambda label, x: label * 1_000_003 + x, others, first.astype(int))

"""A network without delays, division or differences between cells that behaves much like one with.

It proposes how long runs should be, and where else they might start. No statistic comes from it.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from mesokin.deterministic.steady.multistability import States, is_linear, stable_levels
from mesokin.longrun.excursions import whole_counts
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.division import AGE
from mesokin.network.draws import by_means
from mesokin.network.expression import call
from mesokin.network.network import Network, kinetics_of
from mesokin.network.reaction import Reaction
from mesokin.network.sides import terms_of
from mesokin.network.structure import Structure
from mesokin.network.subsystem import conservation_laws, non_accumulating
from mesokin.network.text.syntax import unused_name
from mesokin.numerics.compiled import jit
from mesokin.process.population import draw_own, reached_from

# The slowest of so many cells is slower than about 97% of all.
_CELLS = 32
# A delay of zero becomes this share of the time of the fastest reaction.
_BRIEF = 1e-3


def stand_in(net: Network, cycle: ArrayLike = 1.0) -> Network:
    """The average cell, with exponential delays and with dilution for division after a `cycle`.

    The network's own species come first.
    """
    structure, values = net.structure, net.declared_values()
    values |= {name: net[name] for name in structure.varied}
    taken = {*values, *structure.formulas, *structure.readouts}
    brief, dilution = (unused_name(name, taken) for name in ("least_delay", "dilution"))
    species, reactions = list(structure.species), list[Reaction]()
    for j, reaction in enumerate(net.reactions):
        if (step := reaction.then) is not None:
            added = () if step.reactants else ((unused_name(f"step_{j}", taken), 1.0),)
            species += [name for name, _ in added]
            reactions += [_starting(reaction, added), _completing(structure, step, added, brief)]
        elif reaction.role is None:
            reactions.append(reaction)
    if structure.steps:
        values[brief] = _BRIEF / kinetics_of(net).coefficients.max()
    if structure.division:
        reacting = {name for reaction in reactions for name in reaction.species}
        shared = reacting - dict(structure.division.stated).keys()
        reactions += [Reaction([name], (), dilution) for name in species if name in shared]
        values |= {dilution: math.log(2) / cycle, AGE: call("/", math.log(2) / 2, dilution)}
    return net.rebuilt(values, reactions=reactions, species=species, events=())


def _starting(reaction: Reaction, added: tuple) -> Reaction:
    products = terms_of((*reaction.products, *added), reaction.bursts)
    rate, law = (reaction.rate, None) if reaction.mass_action else (None, reaction.rate)
    return Reaction(reaction.reactants, products, rate, law=law)


def _completing(structure: Structure, step: DelayedStep, added: tuple, brief: str) -> Reaction:
    waiting, products = step.reactants or added, terms_of(step.products, step.bursts)
    (name, count), delay = waiting[0], call("+", by_means(step.after), brief)
    if len(waiting) == count == 1 and not structure.changes(delay):
        return Reaction(waiting, products, call("/", 1.0, delay))
    return Reaction(waiting, products, law=call("/", name, call("*", count, delay)))


def some_cells(net: Network) -> Iterator[dict[str, float]]:
    """The values that differ between cells, for the same few each time. One cell if none does."""
    if not (varied := net.structure.varied):
        yield {}
        return
    drawn = jax.device_get(_own_values(net))
    yield from ({name: float(drawn[name][i]) for name in varied} for i in range(_CELLS))


@jit
def _own_values(net: Network) -> dict[str, Float[jax.Array, " cells"]]:
    keys = jax.random.split(jax.random.key(0), _CELLS)
    return jax.vmap(lambda key: draw_own(net, key)[0])(keys)


def rival_states(net: Network, cycle: float) -> tuple[Network, States]:
    """A stand-in with as many stable states as any, and those. For concrete values."""
    found = stand_in(net, cycle), np.zeros((0, 0))
    if is_linear(found[0].structure) or not non_accumulating(found[0].structure):
        return found
    # Replication makes more of everything, much as a longer cycle does.
    for average in (found[0], stand_in(net, 2 * cycle)) if net.structure.division else found[:1]:
        for cell in (average.set(own) for own in some_cells(net)):
            if len(states := stable_levels(cell)) > len(found[1]):
                found = cell, states
    return found


def start_near(net: Network, cell: Network, levels: Float[np.ndarray, " species"]) -> dict:
    """A `start=` for `net` near these levels of its stand-in, with no step under way."""
    structure = net.structure
    counts = dict(zip(cell.species, whole_counts(cell, levels), strict=True))
    for step in (step for step in structure.steps.values() if step.reactants):
        steps = min(counts[name] // count for name, count in step.reactants)
        counts |= {name: counts[name] + steps * change for name, change in step.change.items()}
    # A total that differs between cells must stay each cell's own.
    laws = conservation_laws(cell.structure.directions) != 0
    differs = np.isin(cell.species, [*reached_from(structure, ())])
    own = laws[laws[:, differs].any(axis=1)].any(axis=0)
    sizes = np.asarray(kinetics_of(cell).molecules_per_unit)
    moved = (i for i, whole in enumerate(structure.whole) if whole and not own[i])
    return {net.species[i]: jnp.float64(counts[net.species[i]] / sizes[i]) for i in moved}

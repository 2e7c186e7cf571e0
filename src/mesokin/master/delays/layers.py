"""The parts of a network that fixed delays separate, and when each one reacts.

A layer downstream of a delay τ is solved τ ahead of the clock, so that steps reach it at once. It
so starts τ early and stops τ early, and the steps that start after it has stopped are left waiting.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mesokin.errors import ModelError
from mesokin.master.delays.variants import REMEDY, Variant, decays
from mesokin.master.events.rules import Rules
from mesokin.master.independence import merged
from mesokin.master.space.transitions import Transitions
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Structure

# The delays on the way to a layer.
Lead = tuple[Expr, ...]


class Windows(NamedTuple):
    """From when until when each transition fires."""

    opens: Float[Array, "*times transitions"]
    closes: Float[Array, "*times transitions"]

    def at(self, t: Array) -> Bool[Array, " transitions"]:
        return (self.opens <= t) & (t < self.closes)


@dataclasses.dataclass(frozen=True)
class Layers:
    """The distinct leads, and for each transition the places among them of two layers.

    Attributes:
        own: The layer that it fires in.
        target: The layer that its step leads to, or its own.
        waits: Whether it fires only once its target has stopped, and not only until then.
        resting: Whether all layers have been running for ever.
    """

    leads: tuple[Lead, ...]
    own: tuple[int, ...]
    target: tuple[int, ...]
    waits: tuple[bool, ...]
    resting: bool = False

    def lengths(self, kinetics: Kinetics) -> Float[Array, " leads"]:
        scope = kinetics.scope(kinetics.at_start)
        return jnp.array([sum(map(scope.value, lead), 0.0) for lead in self.leads], float)

    def windows(self, lengths: Float[Array, " leads"], t: Any) -> Windows:
        """For the distribution at the time `t`."""
        own, target, waits = (
            lengths[np.array(self.own)],
            lengths[np.array(self.target)],
            np.array(self.waits),
        )
        opens = -own - (jnp.inf if self.resting else 0.0)
        return Windows(
            jnp.where(waits, jnp.maximum(opens, t - target), opens),
            t - jnp.where(waits, own, target),
        )


@functools.lru_cache(maxsize=128)
def layers_of(
    delayed: Structure, variants: tuple[Variant, ...], transitions: Transitions, rules: Rules | None
) -> Layers | None:
    """For transitions of the network `without_delays`. None if no delay matters to them."""
    originals = {x.reaction: x for x in variants if x.reaction in transitions.reactions}
    if not originals:
        return None
    places = [
        originals[j].original if j in originals else j for j in transitions.reactions.tolist()
    ]
    steps = sorted({x.original for x in originals.values()})
    _require_unread(delayed, places, rules)
    groups = merged(_links(delayed, places, transitions, rules))
    layer = {member: i for i, group in enumerate(groups) for member in group}
    fed = {layer["step", j] for j in steps}
    leads: dict[int, Lead] = {i: () for i in range(len(groups)) if i not in fed}
    for _ in steps:
        for j in (j for j in steps if layer[j] in leads):
            leads.setdefault(layer["step", j], (*leads[layer[j]], delayed.steps[j].after))
    for j in steps:
        step, target = delayed.steps[j], layer["step", j]
        if target == layer["t"]:
            cause = "also follows the time, an input or an event"
        elif layer[j] not in leads or leads[target] != (*leads[layer[j]], step.after):
            cause = "is also tied to what lies upstream, at once or by another delay"
        else:
            continue
        raise ModelError(
            f"what lies downstream of `{step}` {cause}, so the master equation cannot shift it by "
            f"that fixed delay: {REMEDY}"
        )
    distinct = list(dict.fromkeys([(), *leads.values()]))
    own = [distinct.index(leads[layer[j]]) for j in places]
    target = [distinct.index(leads[layer.get(("step", j), layer[j])]) for j in places]
    waits = [j in originals and not originals[j].completes for j in transitions.reactions.tolist()]
    return Layers(tuple(distinct), tuple(own), tuple(target), tuple(waits))


def _require_unread(delayed: Structure, places: list[int], rules: Rules | None) -> None:
    """The molecules that wait are counted only over the last delay, so nothing may read them."""
    readers: dict[str, Any] = {
        f"the event `{x}`": x.expressions for x in (rules.written if rules else ())
    }
    for j in {*places}.difference(decays(delayed)):
        reaction = delayed.reactions[j]
        readers[reaction.label] = (delayed.rates[j], *reaction.sizes, *dict(reaction.reactants))
    for reader, laws in readers.items():
        for name in delayed.reads(laws).intersection(delayed.waiting):
            raise ModelError(
                f"{reader} reads {name}, which waits for a fixed delay, and the master equation "
                f"does not know when each of those molecules will go: {REMEDY}"
            )


def _links(
    delayed: Structure, places: list[int], transitions: Transitions, rules: Rules | None
) -> list[set[Any]]:
    """What acts at the same time: names, the clock `t`, reactions by place, and their steps."""
    counted = np.array(delayed.species)[transitions.counted].tolist()
    varying = {*counted, *(rules.registers if rules else ())}

    def touched(*laws: Any) -> set[Any]:
        read = delayed.reads(laws)
        return read & varying | (set() if read.isdisjoint({"t", *delayed.inputs}) else {"t"})

    links = [{"t"} | touched(*event.expressions) for event in (rules.events if rules else ())]
    for j in places:
        reaction, step = delayed.reactions[j], delayed.steps.get(j)
        bursts = (part for burst in reaction.bursts for part in burst)
        links.append(
            {j} | touched(delayed.rates[j], *dict(reaction.reactants), *reaction.change, *bursts)
        )
        if step is not None:
            bursts = (part for burst in step.bursts for part in burst)
            links.append({("step", j)} | touched(*dict(step.products), *bursts))
    return [{"t"}, *links]

"""Motion along a switch that the flow runs into from both sides.

`F => G, piecewise(5, F > 0, 0)` with a supply of 2 would flip without end at F = 0. The limit of
that flipping runs the reaction at 2: it mixes the laws of the two sides in the share that keeps
the state on the switch (Filippov's solution). Here the share goes from 0 to 1 across a very thin
band about the switch. That is a stiff, smooth equation, and the solver and its derivatives take it
as they do any other.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mesokin.deterministic.solver.frozen_switches import Switch, pull_switches
from mesokin.network.expression import Call, Expr, call, substitute
from mesokin.network.functions import Function
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values
from mesokin.network.structure import Structure

# The band's width relative to the two sides of the comparison, and to how far they move in the
# time so far. It is above the precision with which a switch is found, and below that of a step.
_WIDTH = 1e-10
_ON_ABOVE = {"<": False, "<=": False, ">": True, ">=": True}
# Pools in a chain need one sweep each at most, and pools in a loop converge geometrically.
_SWEEPS = 32
# What a mixed law reads of each band: whether it is in use, and the line that gives the share.
_PARTS = ("sliding", "share", "slope", "centre")


class SlidingSurface(NamedTuple):
    """Where two expressions are equal, and the switches that compare them.

    Attributes:
        on_above: Whether the first switch is on while the first side is the greater.
    """

    sides: tuple[Expr, ...]
    switches: tuple[str, ...]
    on_above: bool

    def name(self, part: str) -> str:
        return f"{self.switches[0]} {part}"

    @property
    def gap(self) -> Expr:
        return Call("-", self.sides)

    @property
    def share(self) -> Expr:
        """How much of the time the switches spend in the position that they are not frozen in."""
        offset = call("-", self.gap, self.name("centre"))
        return call("+", self.name("share"), call("*", self.name("slope"), offset))


@functools.lru_cache(maxsize=128)
def with_sliding(structure: Structure) -> tuple[Structure, tuple[SlidingSurface, ...]]:
    """The smooth structure with laws that can mix, and the surfaces that they can slide along."""
    smooth, switches = pull_switches(structure)
    reactions, formulas, surfaces = list(smooth.reactions), dict(smooth.formulas), []
    for surface in _surfaces(switches):
        names, compared = set(surface.switches), smooth.reads(surface.sides)
        laws = {j: law for j in smooth.varying if not isinstance(law := smooth.rates[j], Function)}
        laws = {j: law for j, law in laws.items() if names & smooth.reads([law])}
        # Only a law that changes what is compared can turn the flow back at once.
        if all(compared.isdisjoint(reactions[j].changed) for j in laws):
            continue
        sliding, mix = surface.name("sliding"), surface.name("mix")
        formulas[mix] = surface.share
        flipped: dict[str, Expr] = {name: call("xor", name, sliding) for name in names}
        for name, expr in smooth.running.items():
            if names & smooth.reads([name]):
                twin = surface.name(f"flips {name}")
                formulas[twin], flipped[name] = substitute(expr, flipped), twin
        for j, law in laws.items():
            other = call("*", mix, call("-", substitute(law, flipped), law))
            mixed = call("+", cast(Expr, reactions[j].rate), call("piecewise", other, sliding, 0.0))
            reactions[j] = reactions[j].with_rate(mixed)
        surfaces.append(surface)
    if not surfaces:
        return smooth, ()
    mixing = dataclasses.replace(smooth, reactions=tuple(reactions), formulas=formulas)
    return mixing, tuple(surfaces)


def _surfaces(switches: tuple[Switch, ...]) -> list[SlidingSurface]:
    groups: dict[frozenset[Expr], list[Switch]] = {}
    for switch in switches:
        if switch.reads_species and switch.expr.op in _ON_ABOVE:
            groups.setdefault(frozenset(switch.expr.args), []).append(switch)
    return [
        SlidingSurface(
            group[0].expr.args, tuple(s.name for s in group), _ON_ABOVE[group[0].expr.op]
        )
        for group in groups.values()
    ]


def bands(surfaces: tuple[SlidingSurface, ...], *parts: Array) -> Named:
    """What the mixed laws read. With no `parts`, nothing slides."""
    names = [surface.name(part) for part in _PARTS for surface in surfaces]
    return Named(names, jnp.concatenate(parts).astype(float) if parts else jnp.zeros(len(names)))


def choose_bands(
    surfaces: tuple[SlidingSurface, ...],
    scope: Scope,
    speeds: Callable[[Named], Float[Array, " surfaces"]],
    time_scale: Array,
) -> Named:
    """Slide along the surfaces that the state is on and cannot leave.

    Args:
        speeds: Given bands, how fast the gap of each surface grows.
    """
    count, gap = len(surfaces), stack_values([surface.gap for surface in surfaces], scope)
    sizes = sum(abs(stack_values([s.sides[i] for s in surfaces], scope)) for i in (0, 1))
    above = jnp.array([(scope[s.switches[0]] == 1) == s.on_above for s in surfaces])
    none, each = jnp.zeros(count), jnp.eye(count + 1, count)
    found = jax.vmap(lambda on: speeds(bands(surfaces, on, on, none, none)))(each)
    # The speeds as the switches stand, and what flipping each adds to them.
    free, turns = found[-1], (found[:-1] - found[-1]).T
    turn = jnp.diag(turns)
    width = _WIDTH * (sizes + 10 * jnp.abs(turn) * time_scale)
    attracts = (jnp.abs(gap) <= width) & jnp.where(above, turn > 0, turn < 0)
    turns = jnp.where(attracts, turns, 0.0)

    # One pool that is empty changes the supply of the next, so the shares are found together.
    def sweep(i: Array, shares: Array) -> Array:
        k = i % count
        share = jnp.clip(shares[k] - (free[k] + turns[k] @ shares) / turn[k], 0.0, 1.0)
        return shares.at[k].set(jnp.where(attracts[k], share, 0.0))

    shares = lax.fori_loop(0, _SWEEPS * count, sweep, none)
    sliding = (shares > 0) & (shares < 1)
    slope = -jnp.sign(turn) / (4 * width)
    return bands(surfaces, *(jnp.where(sliding, x, 0.0) for x in (1.0, shares, slope, gap)))

"""Roots in rate laws, straightened where the solver cannot tell their base from zero.

The slope of `S^0.5` grows without bound as S runs out, so no step is short enough to follow it, or
its derivatives. Below a floor, which is far less than the error allowed in S, a root is therefore
replaced by the parabola from the origin that joins it smoothly.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mesokin.deterministic.flow import Flow, Vector
from mesokin.network.expression import Call, Expr, call
from mesokin.network.functions import Function
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.process.switches import nodes_of

# A base this many floors below zero is there by more than the error of a step, and has no root.
_REALLY_NEGATIVE = 1e7
# The second derivatives of a root overflow below this.
_LOWEST_FLOOR = 1e-100

Root = tuple[Expr, Expr]


def straightened(flow: Flow, t: Array, y: Vector, negligible: Vector, regime: Regime) -> Flow:
    """The flow for a step from `y`. A floor is what `negligible` amounts add to a root's base."""
    kinetics = flow.kinetics
    structure, roots = _rewritten(kinetics.structure)
    if not roots:
        return flow
    fixed, t, y, regime = lax.stop_gradient((kinetics, t, y, regime))

    def parts(y: Vector) -> Array:
        scope = fixed.scope(State(t, flow.levels(y), regime))
        return stack_values([part for root in roots for part in root], scope).reshape(-1, 2).T

    (base, power), (nudged, _) = jax.vmap(parts)(jnp.stack([y, y + negligible]))
    floors = jnp.abs(nudged - base)
    needed = (power > 0) & (power < 1) & (floors > _LOWEST_FLOOR)
    floors = jnp.where(needed & (base > -_REALLY_NEGATIVE * floors), floors, -jnp.inf)
    constants = Named(
        (*kinetics.constants, *roots.values()), jnp.append(kinetics.constants.array, floors)
    )
    return flow.with_kinetics(
        dataclasses.replace(kinetics, structure=structure, constants=constants)
    )


@functools.lru_cache(maxsize=128)
def _rewritten(structure: Structure) -> tuple[Structure, dict[Root, str]]:
    """The structure with straightened roots, and the name of the floor of each base and power."""
    roots: dict[Root, str] = {}
    stiff = {root for j in structure.varying for root in _roots_that_feed_back(structure, j)}

    def floor_of(base: Expr, power: Expr) -> str:
        return roots.setdefault((base, power), f"#floor {len(roots)}")

    def rewrite(expr: Expr) -> Expr:
        if not isinstance(expr, Call):
            return expr
        args = tuple(map(rewrite, expr.args))
        if expr not in stiff:
            return Call(expr.op, args)
        base, power = (*args, 0.5)[:2]
        floor = floor_of(*(*expr.args, 0.5)[:2])
        low = call("<", base, floor)
        x = call("piecewise", call("/", base, floor), low, 1.0)
        bend = call("*", call("-", 1.0, power), call("-", 1.0, x))
        share = call("piecewise", 0.0, call("<", x, 0.0), call("*", x, call("+", 1.0, bend)))
        return call("*", call("^", call("piecewise", floor, low, base), power), share)

    reactions = list(structure.reactions)
    for j in structure.varying:
        reaction, law = reactions[j], structure.rates[j]
        if not isinstance(law, Function):
            reactions[j] = reaction.with_rate(rewrite(law))
        elif used := [name for name, _ in reaction.reactants if name in law.reads]:
            floors = tuple((name, floor_of(name, 0.5)) for name in used)
            reactions[j] = reaction.with_rate(
                _Straight(law.index, law.static, law.reads, law, floors)
            )
    read = structure.reads(structure.rates[j] for j in structure.varying)
    formulas = {k: rewrite(expr) if k in read else expr for k, expr in structure.formulas.items()}
    return dataclasses.replace(structure, reactions=tuple(reactions), formulas=formulas), roots


def _roots_that_feed_back(structure: Structure, reaction: int) -> Iterator[Call]:
    """The powers in a law that may be roots, and whose base the reaction itself changes."""
    changed = structure.reactions[reaction].changed
    for node in nodes_of(structure, [structure.rates[reaction]]):
        match node:
            case Call("^", (_, float(power))) if not 0 < power < 1:
                pass
            case Call("^" | "sqrt", (base, *_)) if not structure.reads([base]).isdisjoint(changed):
                yield node


@dataclasses.dataclass(frozen=True, eq=False)
class _Straight(Function):
    """A rate function, which may hide a root of any reactant. `floors` names each one's floor."""

    law: Function
    floors: tuple[tuple[str, str], ...]

    def __call__(self, values: Any) -> Array:
        def law(changed: dict[str, Array]) -> Array:
            return self.law(Scope((changed, values), {}, values.modules))

        floors = {name: values[floor] for name, floor in self.floors}
        low = {name: values[name] < floor for name, floor in floors.items()}
        raised = {name: jnp.where(low[name], floors[name], values[name]) for name in floors}
        rate = at_floor = law(raised)
        for name, floor in floors.items():
            none = lax.stop_gradient(jnp.where(low[name], 0.0, values[name]))
            lack = jnp.where(low[name], 1 - values[name] / floor, 0.0)
            rate -= lack * (at_floor - law(raised | {name: none}))
        return rate

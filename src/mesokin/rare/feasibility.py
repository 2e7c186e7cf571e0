"""Whether any number of firings can lead to the event, by integer programming."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mesokin.master.condition import scope_at
from mesokin.master.space.transitions import Transitions, transitions_of
from mesokin.network.expression import Call, Expr, names_in
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Structure
from mesokin.rare.target import Bound, Clause

Vector = Float[np.ndarray, " species"]

# Branching beyond this takes too long for a first look, and the event then counts as possible.
_MOST_NODES = 1000
# SciPy's status for a programme with no solution.
_INFEASIBLE = 2


class Feasibility(NamedTuple):
    """Whether the event may be possible, and a state of it that takes few firings, if known."""

    possible: bool
    nearest: Vector | None


def moves_towards(structure: Structure, condition: Expr) -> Transitions:
    """All ways in which the counts can change on the way to a condition, and perhaps more.

    One molecule of a burst and the completion of a step are moves of their own, which can be made
    any number of times if their reaction can fire.
    """
    if not structure.sizes:
        return transitions_of(structure, structure.reads([condition]))
    rows = []
    for j, reaction in enumerate(structure.reactions):
        used = {name: -change for name, change in reaction.change.items() if change < 0}
        needs = dict(reaction.reactants) if reaction.mass_action else used
        for half in reaction.halves:
            rows += [(j, x, needs) for x in (half.change, *({name: 1} for name, _ in half.bursts))]
    reactions, *tables = zip(*rows, strict=True)
    change, needs = (
        [[x.get(k, 0.0) for k in structure.species] for x in table] for table in tables
    )
    known = np.ones(len(structure.species), bool)
    tables = np.array(reactions), np.array(change), np.array(needs)
    return Transitions(known, structure.whole, *tables)


def feasibility(
    kinetics: Kinetics, moves: Transitions, clauses: tuple[Clause, ...], start: Vector
) -> Feasibility:
    """It sees conservation laws, parity, counts that only fall and reactions that never fire.

    Bounds that are not linear are taken to hold, so only a no is certain.
    """
    from scipy.optimize import LinearConstraint, milp

    change = moves.change[_can_fire(kinetics, moves, start)].T
    change = np.pad(change, ((0, 0), (0, 1)))  # the solver needs at least one unknown
    possible, nearest, fewest = False, None, np.inf
    for clause in clauses:
        linear = [
            _linear(kinetics, bound, start) for bound in clause if _is_affine(kinetics, bound.gap)
        ]
        limits = [LinearConstraint(slopes @ change, -np.inf, most) for slopes, most in linear]
        ones = np.ones(change.shape[1])
        found = milp(
            ones,
            integrality=ones,
            constraints=[LinearConstraint(change, -start, np.inf), *limits],  # pyright: ignore[reportArgumentType]
            options={"node_limit": _MOST_NODES},
        )
        possible |= found.status != _INFEASIBLE
        if found.x is not None and found.fun < fewest:
            nearest, fewest = start + change @ np.round(found.x), found.fun
    return Feasibility(possible, nearest)


def _can_fire(kinetics: Kinetics, moves: Transitions, start: Vector) -> Bool[np.ndarray, " moves"]:
    """The moves with a rate whose reactants are there, or can be made."""
    most, has_rate = start, np.asarray(kinetics.coefficients)[moves.reactions] != 0
    while True:
        firing = moves.enabled(most) & has_rate
        wider = np.where((moves.change[firing] > 0).any(axis=0), np.inf, most)
        if np.array_equal(wider, most):
            return firing
        most = wider


def _is_affine(kinetics: Kinetics, expr: Expr) -> bool:
    def varies(part: Expr) -> bool:
        return not set(kinetics.structure.species).isdisjoint(names_in(part))

    if not isinstance(expr, Call) or not varies(expr):
        return True
    varying = list(filter(varies, expr.args))
    scaling = (expr.op == "*" and len(varying) == 1) or (
        expr.op == "/" and not varies(expr.args[1])
    )
    parts = all(_is_affine(kinetics, part) for part in varying)
    return parts and (scaling or expr.op in ("+", "-", "neg"))


def _linear(kinetics: Kinetics, bound: Bound, start: Vector) -> tuple[Vector, float]:
    """Slopes and a limit such that the bound needs `slopes @ (counts - start) <= limit`."""
    states = start + np.eye(len(start) + 1, len(start), k=-1)
    gaps = np.broadcast_to(scope_at(kinetics, states, np).value(bound.gap), len(states))
    if not np.isfinite(gaps).all():
        return 0 * start, np.inf
    slopes = gaps[1:] - gaps[0]
    unit = np.abs(slopes[slopes != 0]).min() if slopes.any() else 1.0
    slopes, limit = slopes / unit, -gaps[0] / unit
    if np.allclose(slopes, slopes.round(), rtol=0, atol=1e-9):
        return slopes.round(), np.ceil(limit - 1e-6) - 1 if bound.strict else np.floor(limit + 1e-6)
    return slopes, limit

"""The noise that the draws of an event add, by the law of total variance."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.network.draws import Drawer, draws_in
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr
from mesokin.network.structure import Structure
from mesokin.noise.sources.weights import Weights, for_each_draw
from mesokin.numerics.product import product
from mesokin.process.events import count_draws
from mesokin.process.switches import random_names

Levels = Float[Array, " size"]
Covariance = Float[Array, "size size"]


def drawn_noise(
    structure: Structure, fire: Callable[[Drawer], Levels], weights: Weights | None = None
) -> Covariance:
    """The covariance of what `fire` gives, which is affine in the draws.

    Moving a draw by 1 shows its effect, and moving it by its variance gives the other factor. That
    takes no square root, which would have no derivative where a species has no molecules.
    """

    def moved(shifts: Array) -> Levels:
        return fire(lambda k, source: source.mean + shifts[0, k] + shifts[1, k] * source.variance)

    slopes = jax.jacfwd(moved)(jnp.zeros((2, count_draws(structure))))
    effects = slopes[:, 0] if weights is None else slopes[:, 0] * for_each_draw(structure, weights)
    return product(effects, slopes[:, 1].T)


def amplified(noise: Callable[[Levels], Covariance], levels: Levels, spread: Covariance) -> Array:
    """What a quadratic `noise` gains on average, in cells whose levels have this covariance."""

    def bend(first: Levels, second: Levels) -> Covariance:
        return jax.jvp(lambda x: jax.jvp(noise, (x,), (first,))[1], (levels,), (second,))[1]

    return jax.vmap(bend)(jnp.eye(len(levels)), spread).sum(axis=0) / 2


def require_affine_draws(structure: Structure) -> None:
    """Refuse an assignment whose mean and variance do not follow from those of its draws."""
    for event in structure.events:
        for target, value in event.assignments:
            if not _is_affine(value):
                raise ModelError(
                    f"what `{event}` gives {target} is not linear in its draws, so their moments "
                    "do not give its own: use simulate"
                )
            if event.values_at_trigger and draws_in(value):
                raise ModelError(f"`{event}` draws at its trigger: leave values_at_trigger out")


def _is_affine(expr: Expr) -> bool:
    if not (isinstance(expr, Call) and draws_in(expr)):
        return True
    drawn = [i for i, arg in enumerate(expr.args) if draws_in(arg)]
    allowed = {
        **dict.fromkeys(("+", "-", "neg"), drawn),
        **dict.fromkeys(("/", "binomial", "poisson", "normal"), (0,)),
        "*": drawn[:1],
        "piecewise": range(0, len(expr.args), 2),
    }
    return all(i in allowed.get(expr.op, ()) and _is_affine(expr.args[i]) for i in drawn)


@functools.lru_cache(maxsize=128)
def curved_draws(structure: Structure) -> tuple[Event, ...]:
    """The events whose noise may grow faster than the state, as with `P * gamma(1, 0.2)`."""
    random = random_names(structure, structure.species, at_age=True)

    def is_certain(*exprs: Any) -> bool:
        return random.isdisjoint(structure.reads_at_age(exprs))

    def is_linear(expr: Expr) -> bool:
        if not (isinstance(expr, Call) and draws_in(expr)) or is_certain(expr):
            return True
        if expr.op in ("+", "-", "neg"):
            return all(map(is_linear, expr.args))
        others = expr.args[1:]
        if expr.op in ("*", "piecewise"):
            others = [arg for arg in expr.args if not draws_in(arg)]
        elif expr.op not in ("/", "binomial", "poisson", "normal"):
            return False
        return is_certain(*others) and all(map(is_linear, expr.args))

    return tuple(x for x in structure.events if not all(is_linear(v) for _, v in x.assignments))

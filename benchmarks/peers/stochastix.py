"""stochastix: the direct method in JAX, in float32. Its fast loop records only the last state."""

import functools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import stochastix

from peers.interface import Grid, Outcome, Scheme, Setting, Simulator, Step


def reaction_of(step: Step) -> stochastix.Reaction:
    """Its propensities are binomial coefficients, so the constant makes up for their 1/s!."""
    symmetry = math.prod(map(math.factorial, Counter(step.reactants).values()))
    equation = f"{_side(step.reactants)} -> {_side(step.products)}"
    return stochastix.Reaction(equation, stochastix.kinetics.MassAction(step.constant * symmetry))


def _side(names: tuple[str, ...]) -> str:
    return " + ".join(f"{count} {name}" for name, count in Counter(names).items()) or "0"


def build(scheme: Scheme, batch: int) -> Simulator:
    jax.config.update("jax_enable_x64", False)
    network = stochastix.ReactionNetwork(map(reaction_of, scheme.steps))
    start = jnp.array([scheme.initial[name] for name in network.species], float)
    order = np.array([network.species.index(name) for name in scheme.initial])
    options = {"solver": stochastix.DirectMethod(), "save_propensities": False}

    def one_run(key: jax.Array, end: jax.Array) -> jax.Array:
        run = stochastix.faststochsimsolve(
            key, network, start, T=end, max_steps=2**31 - 1, **options
        )
        return run.x[-1, order]

    @jax.jit
    def one_batch(seed: int, index: int, end: float) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), index)
        if batch == 1:
            return one_run(key, end)[None]
        return jax.vmap(one_run, (0, None))(jax.random.split(key, batch), end)

    def simulate(grid: Grid, runs: int, seed: int) -> Outcome:
        return Outcome(np.concatenate([one_batch(seed, i, grid.end) for i in range(runs // batch)]))

    return simulate


SETTINGS = [
    Setting("float32", functools.partial(build, batch=1)),
    *(Setting(f"float32, vmap of {n}", functools.partial(build, batch=n), n) for n in (64, 1024)),
]

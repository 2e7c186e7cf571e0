"""NumPyro's NUTS, in coordinates z that the curvature at a mode makes round.

Between its transitions a chain may jump to the same z of another mode.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from mesokin.inference.likelihoods.likelihood import Likelihood
from mesokin.inference.objective import OUTGROWN, Keys, Objective, cost, goes_forward
from mesokin.inference.samplers.chains import Chains, run_chains
from mesokin.inference.samplers.modes import Mode
from mesokin.inference.transform import ParameterTransform, Vector, host_generator
from mesokin.numerics.compiled import jit
from mesokin.process.status import Status

# The choices of sub-steps or states are made to suffice this many sds from the centre.
_COVERED = 4.0
# Chains start with this many times a mode's sd, so that R-hat can tell whether they have met.
_APART = 1.5
# A little above NumPyro's default, for tails that are steeper than the curvature says.
_ACCEPTANCE = 0.85


class _Peaks(NamedTuple):
    """A posterior, and its `modes` along a first axis."""

    likelihood: Likelihood
    transform: ParameterTransform
    modes: Mode

    def mode(self, i: Int[Array, ""]) -> Mode:
        return jax.tree.map(lambda x: x[i], self.modes)

    def potential(self, i: Int[Array, ""], z: Array) -> Array:
        x = self.mode(i).at(z)
        value, outcome = cost(x, self.likelihood, self.transform, jax.random.key(0))
        return jnp.where(outcome.status == Status.OK, value, jnp.inf)


class _Trajectory(NamedTuple):
    """NumPyro's state of a chain, and the mode whose coordinates it is in."""

    hmc: Any
    mode: Int[Array, "*chains"]
    latest: Chains


@dataclasses.dataclass(frozen=True)
class _Kernel:
    warmup: int

    def _numpyro(self, peaks: _Peaks, i: Array, known: tuple, key: PRNGKeyArray) -> tuple:
        """The first state, given the position, potential and gradient; and the transition."""
        from numpyro.infer.hmc import hmc
        from numpyro.infer.util import ParamInfo

        begin, transition = hmc(lambda z: peaks.potential(i, z))
        options: Any = {"dense_mass": True, "trajectory_length": None, "rng_key": key}
        options["target_accept_prob"] = _ACCEPTANCE
        options["forward_mode_differentiation"] = goes_forward(known[0])
        return begin(ParamInfo(*known), self.warmup, **options), transition

    def begin(self, peaks: _Peaks, i: Array, known: tuple, key: PRNGKeyArray) -> _Trajectory:
        return _described(peaks, i, self._numpyro(peaks, i, known, key)[0])

    def __call__(self, peaks: _Peaks, chains: _Trajectory) -> _Trajectory:
        def chain(own: _Trajectory) -> _Trajectory:
            i, state = own.mode, own.hmc
            known = (state.z, state.potential_energy, state.z_grad)
            state = self._numpyro(peaks, i, known, state.rng_key)[1](state)
            if len(peaks.modes.centre) > 1:
                i, state = _jump(peaks, i, state)
            return _described(peaks, i, state)

        return lax.map(chain, chains)


_begin = jit(_Kernel.begin, static_argnums=0)


def _described(peaks: _Peaks, i: Array, state: Any) -> _Trajectory:
    mode = peaks.mode(i)
    x = mode.at(mode.stretch @ state.z)
    latest = Chains(x, -state.potential_energy, state.accept_prob, state.diverging)
    return _Trajectory(state, i, latest)


def _jump(peaks: _Peaks, i: Array, state: Any) -> tuple[Array, Any]:
    """A Metropolis step from mode i to a random one, whose ratio includes their volumes."""
    key, choosing, deciding = jax.random.split(state.rng_key, 3)
    j = jax.random.randint(choosing, (), 0, len(peaks.modes.centre))
    differentiate = jax.jacfwd if goes_forward(state.z) else jax.jacrev
    with_value = differentiate(lambda z: (peaks.potential(j, z),) * 2, has_aux=True)
    gradient, potential = with_value(state.z)
    gain = state.potential_energy - potential + peaks.mode(j).log_volume - peaks.mode(i).log_volume
    taken = (jnp.log(jax.random.uniform(deciding)) < gain) & jnp.isfinite(gradient).all()
    old, new = (i, state.potential_energy, state.z_grad), (j, potential, gradient)
    i, potential, gradient = (jnp.where(taken, *pair) for pair in zip(new, old, strict=True))
    return i, state._replace(potential_energy=potential, z_grad=gradient, rng_key=key)


def nuts(
    objective: Objective, modes: list[Mode], chains: int, warmup: int, draws: int, keys: Keys
) -> Chains:
    """The chains take turns among the `modes` to start at."""
    for mode in modes:
        for x in mode.centre + _COVERED * np.vstack([mode.basis.T, -mode.basis.T]):
            if objective(x).status in OUTGROWN:
                objective.choose(x)
    peaks = _Peaks(objective.likelihood.unlabelled(), objective.transform, _stacked(modes))
    kernel, states = _Kernel(warmup), []
    for i in np.arange(chains) % len(modes):
        known = _near(objective, modes[i], next(keys))
        states.append(_begin(kernel, peaks, i, known, jax.random.key_data(next(keys))))
    return run_chains(kernel, peaks, _stacked(states), range(warmup, warmup + draws), "sampling")[0]


def _near(objective: Objective, mode: Mode, key: PRNGKeyArray) -> tuple[Vector, float, Vector]:
    """A random z that does not fail, with its potential and gradient."""
    z = _APART * host_generator(key).normal(size=len(mode.centre))
    while not (point := objective(mode.at(z))).ok and z.any():
        z = np.where(np.abs(z) < 1e-3, 0.0, z / 2)
    return z, point.cost, point.gradient @ mode.basis


def _stacked(trees: list) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

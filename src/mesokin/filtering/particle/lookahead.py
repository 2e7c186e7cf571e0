"""Steering particles towards the data still to come: a twisted particle filter.

Linearised about an EKF's path, a particle's mean follows a linear model whose inputs are its
standard normal draws. One backward Riccati pass then gives the best proposal for each draw, and the
likelihood of the later data as a function of the mean. Weights correct for both, so a poor guide
costs variance but no bias. Each is mixed with its plain counterpart, which bounds those weights
where the model strays from its linearisation (Hesterberg 1995).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.filtering.individuals import DataRow
from mesokin.filtering.system import System
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Gaussian
from mesokin.numerics.linalg import inverse, psd_factor

Means = Float[Array, "particles size"]

# Of the draws. No weight then exceeds ten times the plain one, at a tenth more particles.
_PLAIN_SHARE = 0.1


def _plain_share(means: Means) -> float:
    """A cloud too small to spare a whole particle for the plain proposal would only get noisier."""
    return _PLAIN_SHARE if _PLAIN_SHARE * len(means) >= 1 else 0.0


def _mixed(log_ratio: Array, share: float) -> Array:
    """The logarithm of a mixture over its plain part, given that of the other part over it."""
    return jnp.logaddexp(np.log1p(-share) + log_ratio, np.log(share)) if share else log_ratio


class Twist(NamedTuple):
    """The log-likelihood of later data, up to a constant, near a mean of `centre`."""

    centre: Float[Array, "*rows size"]
    slope: Float[Array, "*rows size"]
    curvature: Float[Array, "*rows size size"]

    def __call__(self, means: Means) -> Float[Array, " particles"]:
        deviations = means[:, : len(self.centre)] - self.centre
        twist = jnp.sum(deviations * (self.slope - deviations @ self.curvature / 2), axis=1)
        return _mixed(twist, _plain_share(means))


class Proposal(NamedTuple):
    """The draws are `offset` − `gain` (mean − `centre`) + `root` times standard normals."""

    centre: Float[Array, "*substeps size"]
    offset: Float[Array, "*substeps sampled"]
    gain: Float[Array, "*substeps sampled size"]
    root: Float[Array, "*substeps sampled sampled"]

    def __call__(
        self, means: Means, normals: Array, key: PRNGKeyArray
    ) -> tuple[Array, Float[Array, " particles"]]:
        """The draws, and the logarithm of their true density over the proposed one."""
        deviations = means[:, : len(self.centre)] - self.centre
        centres = self.offset - deviations @ self.gain.T
        draws = centres + normals @ self.root.T
        if share := _plain_share(means):
            draws = jnp.where(jax.random.bernoulli(key, share, (len(means), 1)), normals, draws)
            normals = (draws - centres) @ inverse(self.root).T
        gain = jnp.sum(draws**2 - normals**2, axis=1) / 2 - jnp.log(jnp.diag(self.root)).sum()
        return draws, -_mixed(gain, share)


class Lookahead(NamedTuple):
    """For one row: the twist at its start and after its data, and a proposal for each sub-step."""

    before: Twist
    proposals: Proposal
    after: Twist


class _Substep(NamedTuple):
    """Deviations from the path go to `slope` (deviation + `loading` draws)."""

    centre: Array
    loading: Array
    slope: Array


class _Update(NamedTuple):
    """The data map a deviation to `slope` deviation + `shift`, and have the likelihood `own`."""

    centre: Array
    slope: Array
    shift: Array
    own: Twist


def look_ahead(
    system: System, sampled: np.ndarray, whole: Gaussian, own: Array, rows: DataRow
) -> Lookahead:
    """For `rows`, from the cloud as one Gaussian and a typical particle's `own` covariance."""

    def forward(carry: tuple[Gaussian, Array], row: DataRow) -> tuple:
        carry, substeps = _cross(system, sampled, carry, row)
        carry, update = _take_in(system, *carry, row)
        return carry, (substeps, update)

    def backward(later: tuple[Array, Array], row: tuple[_Substep, _Update]) -> tuple:
        substeps, update = row
        slope, curvature = later
        pulled = update.slope.T @ (slope - curvature @ update.shift) + update.own.slope
        bent = update.slope.T @ curvature @ update.slope + update.own.curvature
        earlier, proposals = lax.scan(_steer, (pulled, bent), substeps, reverse=True)
        return earlier, (proposals, Twist(update.centre, *later))

    path = lax.scan(forward, (whole, own), rows)[1]
    flat = jnp.zeros(system.size), jnp.zeros((system.size,) * 2)
    proposals, after = lax.scan(backward, flat, path, reverse=True)[1]
    # Where the EKF fails, the particles go unguided.
    usable = jnp.all(jnp.array([jnp.isfinite(x).all() for x in (*proposals, *after)]))
    root = jnp.where(usable, proposals.root, np.eye(len(sampled)))
    proposals, after = jax.tree.map(lambda x: jnp.where(usable, x, 0.0), (proposals, after))
    before = jax.tree.map(lambda x: jnp.concatenate([jnp.zeros_like(x[:1]), x[:-1]]), after)
    return Lookahead(before, proposals._replace(root=root), after)


def _cross(
    system: System, sampled: np.ndarray, carry: tuple[Gaussian, Array], row: DataRow
) -> tuple[tuple[Gaussian, Array], _Substep]:
    """The EKF and a particle's covariance at the end of the row, and each sub-step on the way."""
    transition, leg = system.transition, row.leg

    def substep(state: tuple, i: Array, t: Array, h: Array) -> tuple:
        (whole, own), log = state
        step = transition.step(t, h, leg.epoch, None, whole.mean)
        loading, own = gaussian.loadings(own, sampled, leg.end > leg.start)
        entry = _Substep(whole.mean, loading, step.slope)
        return _moved(whole, own, step), jax.tree.map(lambda a, b: a.at[i].set(b), log, entry)

    size = system.size
    shapes = ((size,), (size, len(sampled)), (size, size))
    log = _Substep(*(jnp.zeros((system.steps.count, *shape)) for shape in shapes))
    (whole, own), log = system.steps.along(leg, substep, (carry, log))
    if not transition.has_events:
        return (whole, own), log
    jump = transition.jump(leg, whole.mean)
    slopes = log.slope.at[-1].set(jump.slope @ log.slope[-1])
    return _moved(whole, own, jump), log._replace(slope=slopes)


def _moved(whole: Gaussian, own: Array, step: gaussian.Affine) -> tuple[Gaussian, Array]:
    own = gaussian.propagate(Gaussian(whole.mean, own), step).covariance
    return gaussian.propagate(whole, step), own


def _take_in(
    system: System, whole: Gaussian, own: Array, row: DataRow
) -> tuple[tuple[Gaussian, Array], _Update]:
    y, present = system.measured(row)
    reading = system.reading(whole.mean, row)
    posterior = gaussian.observe(whole, reading, y, present)[0]
    slope, residual = reading.slope * present[:, None], (y - reading.mean) * present
    precision = inverse(slope @ own @ slope.T + reading.noise + jnp.diag(1.0 - present))
    pull = slope.T @ precision
    kept = jnp.eye(system.size) - own @ pull @ slope
    shift = own @ pull @ residual - (posterior.mean - whole.mean)
    update = _Update(posterior.mean, kept, shift, Twist(whole.mean, pull @ residual, pull @ slope))
    return (posterior, kept @ own), update


def _steer(later: tuple[Array, Array], step: _Substep) -> tuple[tuple[Array, Array], Proposal]:
    """One sub-step back: the twist before its draws, and their distribution under the later one."""
    slope, curvature = step.slope.T @ later[0], step.slope.T @ later[1] @ step.slope
    coupling = curvature @ step.loading
    covariance = inverse(np.eye(coupling.shape[1]) + step.loading.T @ coupling)
    offset, gain = covariance @ (slope @ step.loading), covariance @ coupling.T
    curvature = curvature - coupling @ gain
    earlier = slope - coupling @ offset, (curvature + curvature.T) / 2
    return earlier, Proposal(step.centre, offset, gain, psd_factor(covariance))

"""Steering particles towards the data still to come: a twisted particle filter.

Linearised about an EKF's path, a particle's mean follows a linear model whose inputs are its
standard normal draws. One backward Riccati pass then gives the best proposal for each draw, and the
likelihood of the later data as a function of the mean, by which to resample. Weights correct for
both, so a poor guide costs variance but no bias.

From one resampling to the next, a share of the particles ignore the guide, and every particle is
weighed as a draw from that mixture. No weight then exceeds the plain filter's by more than the
inverse of the share, however far the model strays from its linearisation (Hesterberg 1995).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mesokin.filtering.individuals import DataRow
from mesokin.filtering.loops import scan_needed
from mesokin.filtering.system import System
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Gaussian
from mesokin.numerics.linalg import inverse, psd_factor
from mesokin.numerics.product import product, spread
from mesokin.numerics.sparse import with_entry

Means = Float[Array, "particles size"]


class Steering(NamedTuple):
    """How a cloud has been guided since it was last resampled.

    Attributes:
        plain: Which particles ignore the guide.
        log_ratio: How much likelier each one's ancestor and draws are with the guide than without.
        log_total: Of the weights that the likelihood so far stands for.
    """

    plain: Bool[Array, " particles"]
    log_ratio: Float[Array, " particles"]
    log_total: Float[Array, ""]

    @classmethod
    def at_start(cls, log_weights: Array, share: float, key: PRNGKeyArray) -> "Steering":
        """Each particle is plain with the chance `share`, and so is that share of them all."""
        turns = (jax.random.uniform(key) + share * np.arange(len(log_weights))) % 1
        return cls(turns < share, jnp.zeros(len(log_weights)), logsumexp(log_weights))

    def correction(self, share: float) -> Float[Array, " particles"]:
        """The log-weights that undo the guide's pull, if this `share` of the particles is plain."""
        if not share:
            return -self.log_ratio
        return -jnp.logaddexp(np.log1p(-share) + self.log_ratio, np.log(share))


class Twist(NamedTuple):
    """The log-likelihood of later data, up to a constant, near a mean of `centre`."""

    centre: Float[Array, "*rows size"]
    slope: Float[Array, "*rows size"]
    curvature: Float[Array, "*rows size size"]

    def __call__(self, means: Means) -> Float[Array, " particles"]:
        deviations = means[:, : len(self.centre)] - self.centre
        return jnp.sum(deviations * (self.slope - deviations @ self.curvature / 2), axis=1)


class Proposal(NamedTuple):
    """The draws are `offset` − `gain` (mean − `centre`) + `root` times standard normals.

    Attributes:
        whiten: The inverse of the root. Both are triangular.
    """

    centre: Float[Array, "*substeps size"]
    offset: Float[Array, "*substeps sampled"]
    gain: Float[Array, "*substeps sampled size"]
    root: Float[Array, "*substeps sampled sampled"]
    whiten: Float[Array, "*substeps sampled sampled"]

    def __call__(
        self, means: Means, normals: Array, plain: Bool[Array, " particles"]
    ) -> tuple[Array, Float[Array, " particles"]]:
        """The draws, and the logarithm of their density with the guide over that without."""
        deviations = means[:, : len(self.centre)] - self.centre
        centres = self.offset - product(deviations, self.gain.T)
        draws = jnp.where(plain[:, None], normals, centres + product(normals, self.root.T))
        whitened = product(draws - centres, self.whiten.T)
        narrowing = jnp.log(gaussian.diagonal(self.whiten)).sum()
        return draws, jnp.sum(draws**2 - whitened**2, axis=1) / 2 + narrowing


class Lookahead(NamedTuple):
    """For one row: a proposal for each sub-step, and the twist after its data."""

    proposals: Proposal
    twist: Twist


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
        shifted = slope - product(curvature, update.shift)
        pulled = product(update.slope.T, shifted) + update.own.slope
        bent = spread(update.slope.T, curvature) + update.own.curvature
        earlier, proposals = lax.scan(_steer, (pulled, bent), substeps, reverse=True)
        return earlier, (proposals, Twist(update.centre, *later))

    path = scan_needed(system.steps, forward, (whole, own), rows, rows.spare)[1]
    flat = jnp.zeros(system.size), jnp.zeros((system.size,) * 2)
    proposals, after = lax.scan(backward, flat, path, reverse=True)[1]
    # Where the EKF fails, the particles go unguided.
    usable = jnp.all(jnp.array([jnp.isfinite(x).all() for x in (*proposals, *after)]))
    proposals, after = jax.tree.map(lambda x: jnp.where(usable, x, 0.0), (proposals, after))
    plain = jnp.where(usable, 0.0, np.eye(len(sampled)))
    proposals = proposals._replace(root=proposals.root + plain, whiten=proposals.whiten + plain)
    return Lookahead(proposals, after)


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
        return _moved(whole, own, step), jax.tree.map(lambda a, b: with_entry(a, i, b), log, entry)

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
    slope, curvature = product(step.slope.T, later[0]), spread(step.slope.T, later[1])
    coupling = product(curvature, step.loading)
    whiten = psd_factor(product(step.loading.T, coupling) + np.eye(coupling.shape[1])).T
    root = inverse(whiten)
    covariance = product(root, root.T)
    offset = product(covariance, product(step.loading.T, slope))
    gain = product(covariance, coupling.T)
    curvature = curvature - product(coupling, gain)
    earlier = slope - product(coupling, offset), (curvature + curvature.T) / 2
    return earlier, Proposal(step.centre, offset, gain, root, whiten)

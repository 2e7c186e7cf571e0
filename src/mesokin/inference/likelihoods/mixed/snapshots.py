"""Snapshots of cells that differ: each is a draw from the mixture of the cells' Gaussians."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import TooLargeError, listing
from mesokin.inference.likelihoods.gaussian_rows import LinearNoiseTerm
from mesokin.inference.likelihoods.rows import Table
from mesokin.inference.likelihoods.term import Outcome, Setting
from mesokin.network.network import Network
from mesokin.noise.cells import sufficient, usual_quadrature
from mesokin.noise.mixture import over_cells, resting_cells
from mesokin.noise.pooled import disagree, pooled_covariance
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.gaussian import Gaussian, mixture
from mesokin.observation.data import Data
from mesokin.process.population import Start
from mesokin.process.quadrature import Quadrature
from mesokin.process.status import Status, blank_unless_ok, first_failure

# What the rougher rule may be off by: in the log-density of a typical row, or in its moments.
_TOLERANCE, _OF_MOMENTS = 1e-3, 1e-6
# A cell's own noise can be far less than the spread of cells, which takes nodes as close as that.
_ORDERS, _HIGHEST_ORDER = (769, 65, 21, 9, 5), 200_000
# The cells behind the Fisher information, which is then good to about 2%.
_SIMULATED = 20_000


class _Mixed(NamedTuple):
    """The Gaussians of the rows for each node, and what they come to together."""

    members: Gaussian
    signals: Float[Array, "nodes rows observables"]
    weights: Float[Array, " nodes"]
    laws: Gaussian
    signal: Table
    log_densities: Float[Array, " rows"]
    status: Int[Array, ""]


class MixedNoiseTerm(LinearNoiseTerm):
    """Unless it is a `mixture`, each row has one Gaussian with the mixture's moments."""

    mixture: bool = eqx.field(static=True)
    quadrature: Quadrature | None = eqx.field(static=True, default=None)

    @property
    def chooses(self) -> bool:
        return True

    def chosen(self, setting: Setting) -> Self:
        net, start = setting.model, None if self.settled else setting.start
        term = dataclasses.replace(self, forward=self.forward.chosen(net, self.ts, start))
        first = self.quadrature or self._usual(net)
        try:
            quadrature, _ = sufficient(
                net, first, lambda x: _mixed(term, setting, x), _HIGHEST_ORDER
            )
        except TooLargeError:
            if not self.mixture:
                raise
            raise TooLargeError(
                f"the cells differ in {listing(net.structure.varied)} by too much more than their "
                "own noise to mix their densities: pass mixture=False to the method, for one "
                "Gaussian with the mixture's moments"
            ) from None
        return dataclasses.replace(term, quadrature=quadrature)

    def review(self, setting: Setting, key: PRNGKeyArray) -> None:
        if not self.settled:
            super().review(setting, key)

    def _found(self, setting: Setting) -> _Mixed:
        return _mixed(self, setting, self.quadrature or self._usual(setting.model))

    def _usual(self, net: Network) -> Quadrature:
        return usual_quadrature(net, _ORDERS) if self.mixture else usual_quadrature(net)

    def laws(self, setting: Setting) -> tuple[Gaussian, Table, Int[Array, ""]]:
        found = self._found(setting)
        return found.laws, found.signal, found.status

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        if not self.mixture:
            return super().evaluate(setting, key)
        found = self._found(setting)
        return self.outcome(setting, found.log_densities, found.laws, found.status)

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Data:
        return self._drawn_from(setting, self._found(setting), key)

    def _drawn_from(self, setting: Setting, found: _Mixed, key: PRNGKeyArray) -> Data:
        rows, (first, second) = jnp.arange(len(found.signal)), jax.random.split(key)
        cells = jax.random.choice(first, len(found.weights), rows.shape, p=found.weights)
        return self.drawn(setting, jax.tree.map(lambda x: x[cells, rows], found.members), second)

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        """That of a mixture has no closed form, so it is from the scores of simulated cells."""
        if not self.mixture:
            return super().root(setting, key)
        found, repeats = self._found(setting), math.ceil(_SIMULATED / self.data.ts.size)

        def repeat(key: PRNGKeyArray) -> Float[Array, " rows"]:
            data = self._drawn_from(*lax.stop_gradient((setting, found)), key)
            densities = dataclasses.replace(self, data=data).log_densities
            logs = jax.vmap(densities, (None, 0, 0))(setting, found.members, found.signals)
            return special.logsumexp(_logarithms(found.weights)[:, None] + logs, axis=0)

        return lax.map(repeat, jax.random.split(key, repeats)).ravel() / repeats**0.5


def _member(net: Network, start: Start, term: LinearNoiseTerm, observation: Any) -> tuple:
    setting = Setting(
        net, observation, term.forward.solve(net, None, None) if term.settled else start
    )
    laws, signal, status = LinearNoiseTerm.laws(term, setting)
    return (laws, signal, term.log_densities(setting, laws, signal)), status


def _logarithms(weights: Array) -> Array:
    return jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1.0)), -jnp.inf)


@filter_jit
def _mixed(term: MixedNoiseTerm, setting: Setting, quadrature: Quadrature) -> _Mixed:
    net, observation, start = setting
    start = None if term.settled else resting_cells(start, net) or start
    found, weights, status = over_cells(_member, net, start, quadrature, term, observation)
    members, signals, logs = found
    fine, rough = special.logsumexp(_logarithms(weights)[:, :, None] + logs, axis=1)
    if term.mixture:
        errors = jnp.where(fine == rough, 0.0, fine - rough)
        coarse = jnp.sum(errors**2) > _TOLERANCE**2 * jnp.sum(term.rows.wanted.any(axis=1))
    else:
        moments = members.mean, jnp.diagonal(members.covariance, axis1=-2, axis2=-1)
        by_rule = jax.vmap(mixture, (0, None, None))(
            weights, *(x.reshape(len(x), -1) for x in moments)
        )
        coarse = disagree(*by_rule, _OF_MOMENTS, _OF_MOMENTS / 100)
    status = first_failure(status, (coarse, Status.TOO_FEW_NODES))
    mean, signal = (jnp.tensordot(weights[0], x, 1) for x in (members.mean, signals))
    pooled = Gaussian(mean, pooled_covariance(weights[0], *members)), signal, fine
    return _Mixed(members, signals, weights[0], *blank_unless_ok(pooled, status), status)

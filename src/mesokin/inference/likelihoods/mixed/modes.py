"""The modes of one cell's posterior, over the normal scores of its own values.

An onset has a mode between each two measurements that might be the first to rise, so a search may
hop from the best mode so far to other starts. The best two are kept. A search that starts from the
*anchors* of an earlier one cannot lose them, and need not hop while they stay.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int

from mesokin.filtering.loops import skipping
from mesokin.numerics.linalg import inverse, psd_factor
from mesokin.numerics.product import product
from mesokin.process.status import Status

Scores = Float[Any, " names"]

# A climb ends when a step promises this little. No step is longer, in the population's sds.
_LEAST_GAIN, _LONGEST_STEP, _MOST_STEPS = 5e-3, 1.5, 60
# The hops along each name, in those sds.
_HOPS = (-0.45, 0.45, -0.9, 0.9, -1.8, 1.8, -0.2, 0.2)
# A mode that has moved less than this from its anchor is still the one that a full search found.
STAYED = 0.15
# Modes are distinct if they are so many of their own sds apart.
_APART = 3.0
# A mode whose log-mass is this far below the best adds nothing.
_NEGLIGIBLE = 9.0


class Reading(NamedTuple):
    """A cell's data at some scores.

    Attributes:
        log: The log-likelihood, with the log-density of the scores but for its constant.
        roots: As in an `Outcome`, without the prior.
        deviates: The residuals in sds, with zeros for missing values.
    """

    log: Float[Array, ""]
    status: Int[Array, ""]
    roots: Float[Array, " entries"]
    deviates: Float[Array, " values"]


Read = Callable[[Scores], Reading]


class Mode(NamedTuple):
    """The `slopes` of the reading have a last axis of names. The `information` is Gauss-Newton's.

    Attributes:
        mass: The logarithm of Laplace's approximation to the integral, or −∞ for a failure.
    """

    scores: Scores
    reading: Reading
    slopes: Reading
    information: Float[Array, "names names"]
    covariance: Float[Array, "names names"]
    mass: Float[Array, ""]

    @property
    def step(self) -> Scores:
        return product(self.covariance, self.slopes.log)

    def distance(self, scores: Scores) -> Float[Array, ""]:
        """In its own sds, squared."""
        return (scores - self.scores) @ product(self.information, scores - self.scores)


class Modes(NamedTuple):
    """The best and the second along a first axis, and which `hops` found a new one that matters."""

    both: Mode
    hops: Bool[Array, " hops"]

    @property
    def best(self) -> Mode:
        return _member(self.both, 0)

    @property
    def spare(self) -> Bool[Array, "2"]:
        return jnp.array([False, ~(self.both.mass[1] > self.both.mass[0] - _NEGLIGIBLE)])

    def share_of(self, read: Read, mode: Mode) -> Read:
        """The part of a reading that belongs to one of them. The parts add up to the whole."""

        def height(mode: Mode, scores: Scores) -> Array:
            return mode.reading.log - mode.distance(scores) / 2

        def part(scores: Scores) -> Reading:
            found, heights = read(scores), jax.vmap(height, (0, None))(self.both, scores)
            share = height(mode, scores) - special.logsumexp(
                jnp.where(self.spare, -jnp.inf, heights)
            )
            return found._replace(log=found.log + jnp.where(self.spare[1], 0.0, share))

        return part

    def each(self, work: Callable[[Mode], Any]) -> Any:
        """With zeros for a second mode that is `spare`."""
        step = skipping(lambda _, mode: (None, work(mode)), None, self.both)
        return lax.scan(step, None, (self.both, self.spare))[1]


def _member(stacked: Mode, i: Any) -> Mode:
    return jax.tree.map(lambda x: x[i], stacked)


def with_slopes(read: Read, scores: Scores) -> tuple[Reading, Reading]:
    def both(scores: Scores) -> tuple[Reading, Reading]:
        found = read(scores)
        return found._replace(status=None), found  # pyright: ignore[reportArgumentType]

    slopes, found = jax.jacfwd(both, has_aux=True)(scores)
    return found, jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0.0), slopes)


def repeated(improve: Callable[[Any], Any], going: Callable, point: Any, most: int) -> tuple:
    """`improve(point)` gives a finding and the next point, at least once. It is compiled once."""
    traced, form = jax.make_jaxpr(improve, return_shape=True)(point)

    def once(loop: tuple) -> tuple:
        found = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(loop[2]))
        return loop[0] + 1, *jax.tree.unflatten(jax.tree.structure(form), found)

    def goes_on(loop: tuple) -> Array:
        return (loop[0] == 0) | ((loop[0] < most) & going(*loop[1:]))

    return lax.while_loop(goes_on, once, (0, _zeros(form[0]), point))[1:]


def _zeros(form: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), form)


@functools.cache
def hops(names: int) -> tuple[Float[np.ndarray, " hops"], Float[np.ndarray, "hops names"]]:
    """Each start is a multiple of the best scores so far, plus an offset. The first is the centre.

    The last three look for a mirror image, as when two rates can trade places.
    """
    along = np.kron(np.eye(names), np.array(_HOPS)[:, None])
    across = np.outer([2.0, -2.0], (-1.0) ** np.arange(names))
    offsets = np.vstack([np.zeros(names), along, np.zeros(names), across])
    return np.array([0.0, *np.ones(len(along)), -1.0, 0.0, 0.0]), offsets


def hops_along(chosen: list[bool]) -> Bool[np.ndarray, " hops"]:
    """The first start, and those along the `chosen` names."""
    return np.array([True, *np.repeat(chosen, len(_HOPS)), False, False, False], bool)


def _at(read: Read, scores: Scores) -> Mode:
    found, slopes = with_slopes(read, scores)
    information = product(slopes.roots.T, slopes.roots) + np.eye(len(scores))
    mass = found.log - jnp.log(jnp.diag(psd_factor(information))).sum()
    mass = jnp.where((found.status == Status.OK) & ~jnp.isnan(mass), mass, -jnp.inf)
    return Mode(scores, found, slopes, information, inverse(information), mass)


def _climbed(read: Read, start: Scores, known: Mode) -> Mode:
    """By Gauss-Newton steps, which also end close to a `known` mode."""

    def improve(search: tuple[Mode, Array]) -> tuple[None, tuple[Mode, Array]]:
        (best, length), first = search, search[1] == 0
        step = length * best.step * jnp.minimum(1, _LONGEST_STEP / jnp.abs(best.step).max())
        trial = _at(read, jnp.where(first, start, best.scores + step))
        better = first | ((trial.mass > -jnp.inf) & (trial.reading.log > best.reading.log))
        best = jax.tree.map(functools.partial(jnp.where, better), trial, best)
        length = jnp.minimum(jnp.where(better, 2, 0.25) * length, 1)
        return None, (best, jnp.where(first, 1.0, length))

    def going(_: None, search: tuple[Mode, Array]) -> Array:
        best, length = search
        new = (known.mass == -jnp.inf) | (known.distance(best.scores) > _APART)
        return new & (length * best.step @ best.slopes.log / 2 > _LEAST_GAIN)

    return repeated(improve, going, (known, jnp.zeros(())), _MOST_STEPS)[1][0]


def _distinct(first: Mode, second: Mode) -> Bool[Array, ""]:
    distance = jnp.minimum(first.distance(second.scores), second.distance(first.scores))
    return (first.mass == -jnp.inf) | (distance > _APART**2)


def modes_of(
    read: Read, anchors: Float[Array, "2 names"], tried: Bool[Any, " hops"], always: bool = False
) -> Modes:
    """`read` must not carry a derivative. An anchor may be NaN."""

    def hop(both: Mode, start: tuple[Array, Array]) -> tuple[Mode, tuple[Array, Array]]:
        known = _member(both, 0)
        found = _climbed(read, start[0] * known.scores + start[1], known)
        new = jax.vmap(_distinct, (0, None))(both, found).all()
        # The newest comes first, so that a failure at every start still shows its status.
        three = jax.tree.map(lambda x, old: jnp.concatenate([x[None], old]), found, both)
        first = jnp.argmax(three.mass)
        apart = jax.vmap(_distinct, (None, 0))(_member(three, first), three)
        masses = jnp.where(apart, three.mass, -jnp.inf)
        both = _member(three, jnp.array([first, jnp.argmax(masses)]))
        return both._replace(mass=jnp.array([three.mass[first], masses.max()])), (new, found.mass)

    names = anchors.shape[1]
    blank = _zeros(jax.eval_shape(functools.partial(_at, read), jnp.zeros(names)))
    both = jax.tree.map(lambda x: jnp.stack([x, x]), blank._replace(mass=blank.mass - jnp.inf))
    multiples, offsets = hops(names)
    starts = np.append([0.0, 0.0], multiples), jnp.vstack([anchors, offsets])
    unless_spare = skipping(hop, both, starts)

    def step(both: Mode, item: tuple[Any, Array, Array]) -> tuple[Mode, tuple[Array, Array]]:
        start, spare, is_hop = item
        moved = jnp.abs(both.scores[0] - anchors).max(axis=1)
        stayed = (both.mass[0] > -jnp.inf) & jnp.any(moved < STAYED)
        return unless_spare(both, (start, spare | (is_hop & stayed & (not always))))

    spare = jnp.append(jnp.isnan(anchors).any(axis=1), ~tried)
    items: Any = starts, spare, np.arange(len(spare)) >= 2
    both, (new, masses) = lax.scan(step, both, items)
    return Modes(both, (new & (masses > both.mass[0] - _NEGLIGIBLE))[2:])


def innovations(mode: Mode) -> Float[Array, " values"]:
    """Each value's residual given only the cell's earlier ones, for a model linear about the mode.

    The deviates at the mode would be too small, since the cell's own values were fitted to them.
    """

    def take_in(belief: tuple[Array, Array], value: tuple[Array, Array]) -> tuple[tuple, Array]:
        (offset, covariance), (deviate, slope) = belief, value
        lean, surprise = product(covariance, slope), deviate + slope @ offset
        variance = 1 + slope @ lean
        offset, covariance = (
            offset - lean * surprise / variance,
            covariance - jnp.outer(lean, lean) / variance,
        )
        return (offset, covariance), surprise / jnp.sqrt(variance)

    prior = -mode.scores, jnp.eye(len(mode.scores))
    return lax.scan(take_in, prior, (mode.reading.deviates, mode.slopes.deviates))[1]

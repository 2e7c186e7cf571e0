"""Integrals over all frequencies of a function that oscillates for ever, with known periods.

The function is smooth but for factors exp(-iωτ). Where a panel holds many of their cycles, turning
the factors splits it into harmonics with smooth amplitudes, and Filon's rule integrates each
exactly. So panels widen with the frequency, and a tail that falls as 1/ω² costs a few dozen.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Complex, Float
from numpy.polynomial import legendre

from mesokin.numerics.rosenbrock import error_ratio
from mesokin.numerics.tracing import in_any_member

# From a frequency and a turn for each period, to an array.
Integrand = Callable[[Float[Array, ""], Complex[Array, " periods"]], Complex[Array, "..."]]

_ORDER, _FIRST_PANELS, _MOST_PANELS = 16, 64, 1024
# A factor that turns by more than this angle across a panel is split off.
_RESOLVED = 8.0
# From this frequency on, in half panels, integration by parts loses no digits.
_BY_PARTS = 20.0


class Panels(NamedTuple):
    """Intervals of the frequency. Those that are not used have no width."""

    low: Float[Array, " panels"]
    high: Float[Array, " panels"]


@functools.cache
def _rules() -> tuple[np.ndarray, ...]:
    """The nodes, the map to Legendre coefficients, and two ways to integrate a node's polynomial.

    Those are a finer Gauss rule with its nodes, and the derivatives at 1.
    """
    nodes, (fine, weights) = legendre.leggauss(_ORDER)[0], legendre.leggauss(40)
    to_legendre = np.linalg.inv(legendre.legvander(nodes, _ORDER - 1))
    at_end = [legendre.legval(1.0, legendre.legder(to_legendre, m)) for m in range(_ORDER)]
    on_fine = weights[:, None] * legendre.legvander(fine, _ORDER - 1) @ to_legendre
    return nodes, to_legendre, fine, on_fine, np.array(at_end)


def _weights(kappa: Float[Array, "*batch"]) -> Complex[Array, "*batch nodes"]:
    """For the integral from -1 to 1 of a polynomial times exp(iκx)."""
    *_, fine, on_fine, at_end = _rules()
    slow = jnp.abs(kappa[..., None]) < _BY_PARTS
    near, far = jnp.where(slow, kappa[..., None], 0.0), jnp.where(slow, 1.0, kappa[..., None])
    powers = jnp.concatenate([far**-m for m in range(1, _ORDER + 1)], axis=-1)
    upper = jnp.exp(1j * far) * ((powers * -(1j ** np.arange(1, _ORDER + 1))) @ at_end)
    return jnp.where(slow, jnp.exp(1j * near * fine) @ on_fine, upper + upper[..., ::-1].conj())


@functools.cache
def _lattice(periods: int) -> tuple[np.ndarray, np.ndarray]:
    """Angles for the factors that tell low harmonics apart, and the harmonic of each residue."""
    radius = {1: 8, 2: 4, 3: 3, 4: 2, 5: 2, 6: 2}.get(periods, 1)
    moves = np.vstack([np.eye(periods, dtype=int), -np.eye(periods, dtype=int), [[0] * periods]])
    sums = itertools.combinations_with_replacement(moves, radius)
    harmonics = np.unique([sum(chosen) for chosen in sums], axis=0)
    for size in itertools.count(len(harmonics)):
        for base in range(1, size):
            steps = np.array([pow(base, k, size) for k in range(periods)])
            if len(set(residues := harmonics @ steps % size)) == len(harmonics):
                by_residue = np.zeros((size, periods))
                by_residue[residues] = harmonics
                return 2 * np.pi * np.outer(np.arange(size), steps) / size, by_residue
    raise AssertionError


def _harmonics(f: Integrand, periods: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """On a panel with centre c, f is the sum of amplitude(ω) exp(-i lag (ω - c)) over these."""
    (angles, harmonics), offsets = _lattice(len(periods)), (high - low) / 2 * _rules()[0]
    split = (high - low) * periods > _RESOLVED
    turns = jnp.exp(1j * angles * split)
    values = jax.vmap(lambda turn: jax.vmap(f, (0, None))((low + high) / 2 + offsets, turn))(turns)
    fourier = np.fft.fft(np.eye(len(angles))) / len(angles)
    lags = jnp.matmul(harmonics, periods * split)
    amplitudes = jnp.tensordot(fourier, values, 1)
    return jnp.einsum("kn,kn...->kn...", jnp.exp(1j * lags[:, None] * offsets), amplitudes), lags


def _on_panel(harmonics: tuple[Array, Array], low: Array, high: Array, t: Array) -> Array:
    (amplitudes, lags), half = harmonics, (high - low) / 2
    weights = half * jnp.exp(1j * t * (low + half)) * _weights((t - lags) * half)
    return jnp.tensordot(weights, amplitudes, 2).real


def integral(
    f: Integrand, periods: Float[Array, " periods"], panels: Panels, t: Float[Array, ""]
) -> Float[Array, "..."]:
    """The real part of the integral of f(ω) exp(iωt) over the panels."""

    def part(low: Array, high: Array) -> Array:
        return _on_panel(_harmonics(f, periods, low, high), low, high, t)

    zeros = jnp.zeros_like(jax.eval_shape(part, panels.low[0], panels.high[0]))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, ends: Panels) -> tuple[Array, None]:
        used = in_any_member(ends.high > ends.low)
        return total + lax.cond(used, part, lambda *_: zeros, *ends), None

    return lax.scan(add, zeros, panels)[0]


class _Refinement(NamedTuple):
    """The panels, how many are `used`, their diagonals and errors. A new error is infinite."""

    panels: Panels
    used: Array
    diagonals: Float[Array, "panels n"]
    errors: Float[Array, " panels"]


def resolved(
    f: Integrand, periods: Float[Array, " periods"], band: tuple[Any, Any], tolerance: float
) -> tuple[Panels, Bool[Array, ""]]:
    """Panels for a positive definite matrix `f` from 0 on, and whether they meet the tolerance.

    Args:
        band: Below the first frequency `f` is flat, and above the second it is negligible.
    """

    def improve(state: _Refinement) -> _Refinement:
        (lows, highs), count, diagonals, errors = state
        worst = jnp.argmax(errors)
        low, high, halved = lows[worst], highs[worst], errors[worst] < jnp.inf
        middle, other = jnp.where(halved, (low + high) / 2, high), jnp.where(halved, count, worst)
        lows = lows.at[other].set(jnp.where(halved, middle, low))
        highs = highs.at[other].set(high).at[worst].set(middle)
        harmonics = _harmonics(f, periods, low, middle)
        diagonal = jnp.diag(_on_panel(harmonics, low, middle, jnp.zeros(())))
        diagonals = diagonals.at[worst].set(diagonal)
        scale = jnp.abs(diagonals.sum(axis=0))
        scale = jnp.sqrt(scale + 1e-16 * scale.max())
        last = jnp.abs(jnp.einsum("mn,kn...->mk...", _rules()[1][-2:], harmonics[0]))
        error = error_ratio((middle - low) / 2 * last.sum(axis=(0, 1)), jnp.outer(scale, scale))
        errors = errors.at[other].set(jnp.inf).at[worst].set(jnp.minimum(error, 1e100))
        return _Refinement(Panels(lows, highs), count + halved, diagonals, errors)

    def going(state: _Refinement) -> Array:
        room = (state.used < _MOST_PANELS) | jnp.isinf(state.errors).any()
        return (state.errors.sum() > tolerance) & room & jnp.isfinite(state.diagonals).all()

    edges = jnp.append(0.0, jnp.geomspace(*band, _FIRST_PANELS))
    unused = jnp.full(_MOST_PANELS - _FIRST_PANELS, band[0])
    panels = Panels(jnp.append(edges[:-1], unused), jnp.append(edges[1:], unused))
    size = jax.eval_shape(f, band[0], periods + 0j).shape[0]
    errors = jnp.where(np.arange(_MOST_PANELS) < _FIRST_PANELS, jnp.inf, 0.0)
    start = _Refinement(panels, jnp.array(_FIRST_PANELS), jnp.zeros((_MOST_PANELS, size)), errors)
    end = lax.while_loop(going, improve, start)
    return end.panels, end.errors.sum() <= tolerance

"""A cheap random stream for each run.

A stream is one 64-bit counter, stepped by the golden ratio and scrambled by the SplitMix64
finaliser (Steele, Lea and Flood 2014). Runs start at places drawn from the user's key, so of N
numbers used in all, a fraction of about N / 2^64 is shared between runs.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt64

Stream = UInt64[Array, "*lanes"]

_GOLDEN = 0x9E3779B97F4A7C15
# One of Steele and Vigna's spectrally good multipliers.
_MULTIPLIER = 0xD1342543DE82EF95
_ONE = np.uint64(0x3FF << 52)
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64)


def seeds(key: PRNGKeyArray, runs: Int[Array, "*lanes"]) -> Stream:
    """The stream of each run, which depends only on the key and the run's number."""
    return of_runs(root_of(key), runs)


def root_of(key: PRNGKeyArray) -> UInt64[Array, ""]:
    """The number from which the streams of all runs follow."""
    root = np.uint64(0)
    for pair in jax.random.key_data(key).astype(jnp.uint64).reshape(-1, 2):
        root = _scramble(root + ((pair[0] << 32) | pair[1]) + np.uint64(_GOLDEN))
    return root  # pyright: ignore[reportReturnType]


def of_runs(root: UInt64[Array, ""], runs: Int[Array, "*lanes"]) -> Stream:
    """The streams of these runs."""
    return _scramble(root + runs.astype(jnp.uint64) * np.uint64(_GOLDEN))


def distance(later: Stream, earlier: Stream) -> Int[Array, "*lanes"]:
    """How many numbers have been skipped between two states of a stream."""
    return ((later - earlier) * np.uint64(pow(_GOLDEN, -1, 2**64))).astype(int)


def skip(stream: Stream, words: int, where: ArrayLike = True) -> Stream:
    """The stream `words` numbers further on, in the lanes that `where` marks."""
    return stream + jnp.where(where, np.uint64(words * _GOLDEN % 2**64), np.uint64(0))


def branch(stream: Stream, count: int) -> UInt64[Array, "count *lanes"]:
    """A stream of its own from each of the next `count` numbers, for draws that take many."""
    words = np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN)
    return _scramble(stream[None] + words.reshape(-1, *[1] * stream.ndim))


def fork(stream: Stream, label: ArrayLike) -> Stream:
    """A stream of its own for each whole `label`, which uses up none of this one's numbers."""
    offset = (jnp.asarray(label).astype(jnp.uint64) + np.uint64(1)) * np.uint64(_MULTIPLIER)
    return _scramble(stream + offset)


def upcoming(stream: UInt64[Array, " 1"], words: int, count: int) -> UInt64[Array, " count"]:
    """A lone stream after each of its next `count` skips of `words` numbers."""
    return stream + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(words * _GOLDEN % 2**64)


def bits(stream: Stream, word: int = 0) -> Stream:
    """The stream's `word`-th number, as 64 random bits."""
    return _scramble(stream + np.uint64(word * _GOLDEN % 2**64))


def uniform(stream: Stream, word: int = 0) -> Float[Array, "*lanes"]:
    """The stream's `word`-th number: uniform with 52 random bits, and never 0 or 1."""
    return _to_unit(bits(stream, word))


def uniform_pair(random: Stream) -> tuple[Float[Array, "*lanes"], Float[Array, "*lanes"]]:
    """Two uniform numbers from 64 random bits, each with 52 bits of its own resolution.

    The pairs fill the unit square as a lattice with a spacing of about 2^-32, which is as even as
    2^64 points can.
    """
    return _to_unit(random), _to_unit(random * np.uint64(_MULTIPLIER))


def _to_unit(random: Stream) -> Float[Array, "*lanes"]:
    return _as_float((random >> 12) | _ONE) - (1 - 2.0**-53)


def _scramble(z: Stream) -> Stream:
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def exponential(stream: Stream, word: int = 0) -> Float[Array, "*lanes"]:
    """The stream's `word`-th number, exponential with mean 1."""
    return -log(uniform(stream, word))


def log(x: Array) -> Array:
    """The logarithm of a positive number, to 1e-13. Unlike XLA's in float64, it vectorises."""
    # Split x into 2^exponent times a mantissa between √½ and √2, and sum the series of atanh.
    pattern = lax.bitcast_convert_type(x, jnp.uint64) + (_ONE - _ROOT_HALF)
    exponent = _as_float((pattern >> 52) | np.uint64(0x433 << 52)) - (2.0**52 + 1023)
    mantissa = _as_float((pattern & np.uint64(2**52 - 1)) + _ROOT_HALF)
    s = (mantissa - 1) / (mantissa + 1)
    s2 = s * s
    s4 = s2 * s2
    low = (2 + s2 * (2 / 3)) + s4 * (2 / 5 + s2 * (2 / 7))
    high = (2 / 9 + s2 * (2 / 11)) + s4 * (2 / 13 + s2 * (2 / 15))
    return exponent * math.log(2) + s * (low + (s4 * s4) * high)


def _as_float(pattern: Array) -> Array:
    return lax.bitcast_convert_type(pattern, jnp.float64)

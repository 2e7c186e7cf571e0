"""Networks and comparisons that the tests of both approximate methods share."""

import jax
import numpy as np

import mesokin as mk

KEY = jax.random.key(7)
TS = np.array([0.5, 2.0, 8.0])
N = 4096

TURNOVER = mk.Network.parse("0 -> X, k\n X -> 0, g", {"k": 1.0, "g": 1.0}, {"X": 0.0})
ISOMERS = mk.Network.parse("A <-> B, f, r", {"f": 1.0, "r": 1.0}, {"A": 3.0, "B": 0.0})
# The last term is a pulse of `dose` molecules, a hundredth of a time unit wide.
DRIVEN = mk.Network.parse(
    "0 => X, k * t + dose * exp(-((t - 1.3) / 0.01)^2) / 0.017724538509",
    {"k": 2.0, "dose": 0.0},
)
HILL = mk.Network.parse(
    "0 => X, 2 * K / (1 + (X / K)^40) + leak\n X => 0, X", {"K": 1e5, "leak": 0.0}, {"X": 1e5}
)
RESET = mk.Network.parse(
    "0 -> X, k\n species C\n when X >= top: X = 0, C = C + 1", {"k": 10.0, "top": 5.0}
)


def run(net, method, ts=TS, n=N, **options):
    return mk.simulate(net, ts, key=KEY, n=n, method=method, **options)


def assert_moments(samples, mean, variance, bias=0.0):
    """Mean and sd are within four standard errors, plus the relative `bias` of a method."""
    samples = np.asarray(samples)
    n, sd, centred = len(samples), np.sqrt(variance), samples - samples.mean(axis=0)
    sd_error = np.sqrt((centred**2).var(axis=0) / n) / (2 * sd)
    np.testing.assert_array_less(abs(samples.mean(axis=0) - mean), 4 * sd / n**0.5 + bias * mean)
    np.testing.assert_array_less(abs(samples.std(axis=0, ddof=1) - sd), 4 * sd_error + bias * sd)


def assert_alike(samples, reference, bias):
    """Mean and variance agree with those of a second sample, within both samples' errors."""
    for power in (1, 2):
        a, b = (x if power == 1 else (x - x.mean(axis=0)) ** 2 for x in (samples, reference))
        error = np.sqrt(a.var(axis=0) / len(a) + b.var(axis=0) / len(b))
        allowed = 4 * error + power * bias * b.mean(axis=0)
        np.testing.assert_array_less(abs(a.mean(axis=0) - b.mean(axis=0)), allowed)


def turnover_moments(k, start, ts=TS):
    survival = np.exp(-ts)
    born = k * (1 - survival)
    return start * survival + born, start * survival * (1 - survival) + born


def isomer_moments(total, rate, ts=TS):
    p = (1 + np.exp(-2 * rate * ts)) / 2
    return total * p, total * p * (1 - p)


def ring(size, each):
    """A closed ring of conversions. From equal counts, each mean stays where it is."""
    text = "\n".join(f"A{i} -> A{(i + 1) % size}, k" for i in range(size))
    return mk.Network.parse(text, {"k": 1.0}, {f"A{i}": each for i in range(size)})

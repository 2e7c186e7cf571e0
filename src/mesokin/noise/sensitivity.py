"""Which constants control a statistic."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.numerics.replicas import replica, sampled_in
from mesokin.numerics.tracing import is_traced
from mesokin.process.arguments import as_count, as_key, require_network
from mesokin.process.driver import Visible
from mesokin.process.status import Status, first_failure
from mesokin.results.result import Result
from mesokin.results.sensitivity import Sensitivity, SensitivityErrors

# Half a 95% interval, in standard errors.
_NORMAL_QUANTILE = 1.959963984540054
# Where control variates leave no noise at all, they still leave this much rounding.
_ROUNDING = 1e-8
# For `rtol` no sensitivity counts as less than this share of the largest, or than this amount.
_SMALL_SHARE, _SMALL = 0.1, 0.01
# Aiming a little high makes it rare to stop just because the scatter looked small.
_OVERSHOOT, _MOST_GROWTH = 1.2, 4.0

# f, and k df/dk by the parameters and by `_others`.
_Sample = tuple[Array, ...]


def sensitivity(
    f: Callable[..., Array],
    net: Network,
    *,
    key: PRNGKeyArray | None = None,
    replicas: int = 16,
    rtol: float | None = None,
    budget: int = 1000,
) -> Sensitivity:
    """d ln f / d ln k for every parameter k, every initial value and the volume.

    ```python
    sensitivity(lambda net: lna(net).fano["P"], net)
    sensitivity(lambda net, key: simulate(net, ts, key=key, n=1000).fano["P"][-1], net, key=key)
    ```

    Args:
        f: Any statistic of the network. With `key` it is called as `f(net, key)`.
        net: The network.
        key: For a statistic that is estimated by simulation. If `f` has a key of its own instead,
            each replica exchanges that for another.
        replicas: How many independent estimates then give the result and its standard error.
        rtol: More are made until the 95% interval of each parameter's sensitivity is within this
            fraction of it. Those below a tenth of the largest, or below 0.01, count as that much.
        budget: The most replicas that `rtol` may take. If they are too few, it warns. With
            `rtol=0` it makes them all.
    """
    require_network(net)
    if as_count(replicas, "replicas") < 2:
        raise ModelError("a standard error needs at least 2 replicas")
    if rtol is not None and not (isinstance(rtol, int | float) and 0 <= rtol < 1):
        raise ModelError(f"rtol must be a fraction from 0 to below 1, such as 0.05, not {rtol!r}")
    budget, source = (
        as_count(budget, "budget"),
        _samples(f, net, None if key is None else as_key(key)),
    )
    samples = list(itertools.islice(source, replicas))
    found = _pooled(net, _stacked(samples)).checked()
    if rtol is None or found.stderr is None:
        return found
    if is_traced(found):
        raise ModelError(
            "sampling to an rtol needs concrete values: under jit or vmap pass replicas=, for "
            "example that of an earlier result"
        )
    with Visible("sampling the sensitivities") as driver:
        driver.count(len(samples))
        while (error := _relative_error(found)) > rtol and len(samples) < budget:
            growth = min(_OVERSHOOT * (error / rtol) ** 2, _MOST_GROWTH) if rtol else _MOST_GROWTH
            driver.total = wanted = min(math.ceil(growth * len(samples)), budget)
            for sample in itertools.islice(source, wanted - len(samples)):
                samples.append(sample)
                driver.count()
            found = _pooled(net, _stacked(samples)).checked()
    if error > rtol > 0:
        message = (
            f"{len(samples):,} replicas give the sensitivities to {error:.2g}, not to an rtol of "
            f"{rtol:g}: pass a larger budget=, or have f make more runs"
        )
        warnings.warn(message, MesokinWarning, stacklevel=2)
    return found


def _relative_error(found: Sensitivity) -> float:
    """The widest half of a 95% interval, over the size of its sensitivity."""
    assert found.stderr is not None
    sizes = np.abs(np.nan_to_num(np.asarray(found.parameters)))
    least = np.maximum(_SMALL_SHARE * sizes.max(axis=-1, keepdims=True, initial=0.0), _SMALL)
    errors = np.asarray(found.stderr) / np.maximum(sizes, least)
    return _NORMAL_QUANTILE * float(errors.max(where=np.isfinite(errors), initial=0.0))


def _stacked(samples: list[_Sample]) -> _Sample:
    xp = jnp if is_traced(samples) else np
    return jax.tree.map(lambda *xs: xp.stack(xs), *samples)


@jit
def _pooled(net: Network, samples: _Sample) -> Sensitivity:
    values, *slopes = samples
    value = values.mean(axis=0)
    parameters, others = (x.mean(axis=0) / value[..., None] for x in slopes)
    others = _others(net).like(others)
    stderr = value_stderr = None
    if len(values) > 1:
        # The result is a ratio of two means, so each replica counts by its residual.
        of_parameters, of_others = (
            _with_rounding(_stderr((x - mean * values[..., None]) / value[..., None]))
            for x, mean in zip(slopes, (parameters, others.array), strict=True)
        )
        stderr = SensitivityErrors(net.parameters.like(of_parameters), others.like(of_others))
        value_stderr = _stderr(values)
    undefined = jnp.all(~jnp.isfinite(value) | (value == 0))
    status = first_failure((undefined, Status.NO_LOGARITHM))
    initial = net.initial.like(others.array[..., : len(net.initial)])
    named = (net.parameters.like(parameters), initial, others.get("volume"))
    return Sensitivity(value, *named, stderr, status, value_stderr, len(values))


def _others(net: Network) -> Named:
    """The initial values and then the volume, unless that is derived."""
    if net._volume is None:
        return net.initial
    volume = net._volume[..., None]
    return Named((*net.initial, "volume"), jnp.concatenate([net.initial.array, volume], axis=-1))


def _stderr(samples: Float[Array, "replicas ..."]) -> Array:
    """Widened by Student's t, so that 1.96 of them make a 95% interval with few replicas too."""
    from scipy.special import stdtrit

    widening = float(stdtrit(len(samples) - 1, 0.975)) / _NORMAL_QUANTILE
    return widening * samples.std(axis=0, ddof=1) / np.sqrt(len(samples))


def _with_rounding(stderr: Array) -> Array:
    return jnp.where(stderr > 0, jnp.maximum(stderr, _ROUNDING), stderr)


def _samples(f: Callable[..., Array], net: Network, key: PRNGKeyArray | None) -> Iterator[_Sample]:
    """One if f is exact, and otherwise as many independent ones as are asked for."""
    first: _Sample = ()
    for number in itertools.count():
        args = () if key is None else (jax.random.fold_in(key, number),)
        with replica(number) as own:
            value, pullback = _linearised(lambda net, args=args: _checked(f(net, *args)), net)
            if not is_traced(value) and jnp.isnan(value).all():
                f(net, *args)  # outside the derivative, a failure raises and names its cause
        sample = (value, *_scaled_gradient(net, value, pullback))
        sampled = sampled_in(pullback, value) if number < 2 else set()
        repeats = number == 1 and _same(first, sample)
        if sampled and (repeats if args else sampled != {number}):
            raise ModelError(
                "f simulates with a key that jit has fixed, so its replicas cannot give an error: "
                "pass the key on, as in sensitivity(lambda net, key: ..., net, key=key)"
            )
        if repeats and not args:
            return  # f has a key, but found an exact way
        yield sample
        if number < 2 and not (sampled or own.used_key or args):
            return
        first = first or sample


def _linearised(f: Callable[[Network], Array], net: Network) -> tuple[Array, Callable]:
    empty = not is_traced(net.initial) and not np.any(np.asarray(net.initial))

    def of(moved: Network) -> Array:
        # 1% of no molecules is none, so a simulation need not run the pairs for their derivative.
        return f(eqx.tree_at(lambda x: x.initial, moved, net.initial) if empty else moved)

    value, pullback = jax.vjp(of, net)
    # To name a bare pullback, JAX's transforms print all of it, which takes longer than its work.
    return value, lambda weights: pullback(weights)


def _checked(value: Any) -> Array:
    if isinstance(value, Result | Named):
        raise ModelError('f must return a number or an array, such as lna(net).fano["P"]')
    if not is_traced(value):
        raise ModelError("f must compute its value from the network that it is given")
    return jnp.asarray(value, float)


def _scaled_gradient(net: Network, value: Array, pullback: Callable) -> list[Array]:
    (gradient,) = jax.vmap(pullback)(np.eye(value.size).reshape(value.size, *value.shape))
    return _scaled(net, gradient, value)


@jit
def _scaled(net: Network, gradient: Network, value: Array) -> list[Array]:
    pairs = ((net.parameters, gradient.parameters), (_others(net), _others(gradient)))
    # Whatever the derivative at zero is, or if there is none, 1% of zero changes nothing.
    scaled = (jnp.where(x.array == 0, 0.0, x.array * d.array) for x, d in pairs)
    return [x.reshape(*value.shape, x.shape[-1]) for x in scaled]


def _same(first: _Sample, second: _Sample) -> bool:
    """Whether two samples are known to agree to the last digit, and not for want of any slope."""
    if is_traced(first, second) or not np.nan_to_num(first[1]).any():
        return False
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))

"""The CPU time to one optimum, beside SciPy with finite differences on the same likelihood.

python benchmarks/fitting_speed.py 5 20 80
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import mesokin as mk
from reporting import describe_machine, markdown_table, on_one_core

HEADER = ("parameters", "`fit`, first", "`fit`, again", "SciPy, first", "SciPy, again", "its calls")
# SciPy is stopped as soon as its log-likelihood is this close.
SAME = 0.01


def problem(count: int) -> tuple[mk.Network, mk.Observation, mk.Data, list[str]]:
    """A ring of species, each with a supply, a decay, a conversion and an initial value."""
    size, rng = max(2, count // 4), np.random.default_rng(0)
    lines, truth = [], {}
    for i in range(size):
        lines += [f"0 -> X{i}, a{i}", f"X{i} -> 0, g{i}", f"X{i} -> X{(i + 1) % size}, c{i}"]
        typical = {f"a{i}": 2.0, f"g{i}": 0.4, f"c{i}": 0.6, f"X{i}": 1.0 if i % 2 else 30.0}
        truth |= {name: x * rng.lognormal(0, 0.3) for name, x in typical.items()}
    net = mk.Network.parse("\n".join([*lines, *(f"{k} = {x}" for k, x in truth.items())]))
    seen, free = mk.Observation(net.species, sd=0.05), list(truth)[:count]
    data = seen.sample(mk.ode(net, np.linspace(0, 10, 31)), key=jax.random.key(0))
    return net.set({k: truth[k] * rng.lognormal(0, 0.5) for k in free}), seen, data, free


def row(count: int) -> list[str]:
    net, seen, data, free = problem(count)
    clock = [time.process_time()]
    for _ in range(2):
        found = mk.fit(net, seen, data, free=free, method=mk.RateEquations())
        clock.append(time.process_time())
    likelihood = mk.likelihood(net, seen, data, method=mk.RateEquations())
    cost = jax.jit(lambda x: -likelihood(dict(zip(free, jnp.exp(x), strict=True))))

    def stop(intermediate_result: optimize.OptimizeResult) -> None:
        if intermediate_result.fun < SAME - found.log_likelihood:
            raise StopIteration

    start = np.log([float(net[name]) for name in free])
    cost(start).block_until_ready()
    clock.append(time.process_time())
    options = {"maxfun": 10**6, "maxcor": 40, "ftol": 0, "gtol": 0}
    peer = optimize.minimize(
        lambda x: float(cost(x)), start, method="L-BFGS-B", callback=stop, options=options
    )
    first, again, compiling, searching = np.diff([*clock, time.process_time()])
    short = peer.fun + found.log_likelihood
    calls = f"{peer.nfev:,}" + (f", and {short:.2g} short" if short > SAME else "")
    times = (first, again, compiling + searching, searching)
    return [str(count), *(f"{seconds:.2f} s" for seconds in times), calls]


def main() -> None:
    on_one_core()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[5, 20, 80])
    print(markdown_table(HEADER, map(row, parser.parse_args().counts)))
    print(describe_machine(["jax", "optax", "scipy"]))


if __name__ == "__main__":
    main()

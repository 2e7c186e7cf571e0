"""NUTS on the EKF beside particle marginal Metropolis-Hastings, on a linear network.

python benchmarks/fitting_samplers.py
"""

import time

import jax
import numpy as np
from numpyro.distributions import LogNormal

import mesokin as mk
from reporting import markdown_table

HEADER = ("sampler", "k", "g", "smallest ESS", "largest R-hat", "CPU s")


def main() -> None:
    net, key = mk.Network.parse("0 -> P, k; P -> 0, g; k = 50; g = 0.5"), jax.random.key(0)
    seen, priors = (
        mk.Observation("P", sd=4.0),
        {"k": LogNormal(3.5, 1.0), "g": LogNormal(-1.0, 1.0)},
    )
    runs = mk.simulate(net, np.arange(1, 31) / 3, key=key)
    data, rows = seen.sample(runs, key=jax.random.key(1)), []
    for method in (mk.EKF(), mk.RBPF(50, sampled="all")):
        started = time.process_time()
        found = mk.posterior(net, seen, data, priors=priors, method=method, key=key)
        errors = {name: found.sd[name] / found.ess[name] ** 0.5 for name in priors}
        rows.append([
            found.sampler,
            *(f"{found.mean[k]:.4g} ± {errors[k]:.2g}, sd {found.sd[k]:.3g}" for k in priors),
            f"{min(found.ess.values()):.0f}",
            f"{max(found.r_hat.values()):.3f}",
            f"{time.process_time() - started:.0f}",
        ])  # fmt: skip
    print(markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()

"""What the filters recover of the two study models, beside what the study printed.

python benchmarks/filters_studies.py jak-stat
python benchmarks/filters_studies.py repressilator
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.distributions import Uniform
from scipy import optimize
from tqdm import tqdm

import mesokin as mk
from outside_data import data_file
from reporting import markdown_table
from state_space import models
from state_space.problems import as_data

DATA_SETS = 10
BOXES = {"V1": (140, 160), "V2": (70, 90), "V3": (90, 110)}
BOXES |= {"K12": (40, 60), "K23": (20, 40), "K31": (30, 50)}
CENTRED = (50.0, 30.0, 40.0)


def jak_stat() -> None:
    table = mk.read_data(data_file("jak-stat/experiment1.csv")).to_dataframe()
    table.loc[0, "pSTAT"] = np.nan
    data, scales = mk.read_data(table), {"s1": 1.0, "s2": 1.0}
    seen = mk.Observation(
        {"pSTAT": "s1 * phosphorylated", "tSTAT": "s2 * cytoplasmic"}, None, scales
    )

    @jax.jit
    def residuals(net: mk.Network, values: dict) -> jax.Array:
        own = {name: value for name, value in values.items() if name not in scales}
        scaled = seen.set({name: values[name] for name in values.keys() - own.keys()})
        options = {"method": mk.EKF(), "substeps": mk.Substeps(32, 10), "process_noise": 0.0}
        return mk.run_filter(net.set(own), scaled, data, **options).residuals.array.ravel()[1:]

    def row(title: str, net: mk.Network, free: list[str]) -> list[str]:
        start = {name: float(net.parameters[name]) for name in net.parameters} | scales

        def at(x: np.ndarray) -> dict:
            return start | dict(zip(free, np.exp(x).tolist(), strict=True))

        x = np.log([start[name] for name in free])
        x = optimize.least_squares(lambda x: residuals(net, at(x)), x).x if free else x
        shown = (at(x).get(k) for k in ("k1", "k2", "k3", "k4", "tau", "s1", "s2"))
        figures = ("" if value is None else f"{value:.3g}" for value in shown)
        return [title, *figures, f"{np.sum(residuals(net, at(x)) ** 2):.1f}"]

    chain, switch = mk.models.jak_stat(), mk.models.jak_stat_switch()
    printed = switch.set(k1=0.0229, k2=2.34, k3=0.117, k4=0.103, tau=6.1, x1=0.5)
    rows = [
        row("chain, fitted", chain, ["k1", "k3", "tau", *scales]),
        row("switch, fitted", switch, ["k1", "k3", "k4", "tau", *scales]),
        row("no export, fitted", switch.set(k4=0.0), ["k1", "k3", *scales]),
        row("switch, as printed", printed, []),
        row("switch, as printed, scales fitted", printed, [*scales]),
    ]
    print(markdown_table(["model", "k1", "k2", "k3", "k4", "τ", "s1", "s2", "χ²"], rows))


def repressilator() -> None:
    net = mk.models.repressilator()
    seen, start = mk.Observation(net.species, sd=1.0), dict.fromkeys(net.species, Uniform(0.0, 1.0))
    options = {
        "start": start,
        "process_noise": 1.0,
        "substeps": mk.Euler(models.DT, models.SUBSTEPS),
    }

    def online(method):
        def estimate(data: mk.Data, key: jax.Array) -> tuple:
            result = mk.run_filter(
                net, seen, data, method=method, key=key, estimate=BOXES, **options
            )
            bands = jnp.array([result.band(name) for name in BOXES])[..., -1]
            return result.parameters.array, bands, result.mean.select(net.species).array

        return estimate

    def by_adam(data: mk.Data, key: jax.Array) -> tuple:
        adam = optax.adam(optax.cosine_decay_schedule(0.05, 200), b2=0.9)

        def loss(x: jax.Array, key: jax.Array) -> jax.Array:
            model = net.set(dict(zip(BOXES, jnp.exp(x), strict=True)))
            return -mk.run_filter(
                model, seen, data, method=mk.RBPF(64), key=key, **options
            ).log_likelihood

        def step(carry: tuple, key: jax.Array) -> tuple:
            change, state = adam.update(jax.grad(loss)(carry[0], key), carry[1])
            return (carry[0] + change, state), None

        x = jnp.log(jnp.array([105.0, 112, 70, 70, 30, 40]))
        return (
            jnp.exp(jax.lax.scan(step, (x, adam.init(x)), jax.random.split(key, 200))[0][0]),
            None,
            None,
        )

    def row(title: str, estimate, thresholds: tuple[float, ...]) -> list[str]:
        model, truth = models.repressilator(thresholds), np.array([*models.V, *thresholds])
        compiled, errors, covered, misses = jax.jit(estimate), [], [], []
        for seed in tqdm(range(DATA_SETS), title):
            first = np.random.default_rng([seed, 1]).random(6)
            ts, states, ys = models.simulate(model, seed, start=first)
            values, bands, means = compiled(as_data(net, model, ts, ys), jax.random.key(seed))
            errors.append(100 * np.abs(values / truth - 1).max())
            if bands is not None:
                covered.append((bands[:, 0] < truth) & (truth < bands[:, 1]))
                misses.append(np.sqrt(np.mean((means - states) ** 2)))
        rest = [f"{np.mean(covered):.0%}", f"{np.median(misses):.2f}"] if covered else ["", ""]
        return [title, str(thresholds), f"{np.median(errors):.1f} ({max(errors):.1f})", *rest]

    all_six = mk.RBPF(2000, sampled=["P1", "P2", "P3", *BOXES])
    rows = [
        row("EKF", online(mk.EKF()), models.K),
        row("UKF", online(mk.UKF()), models.K),
        row("RBPF likelihood and Adam", by_adam, models.K),
        row("RBPF, V linear, Liu-West on K", online(mk.RBPF(2000)), CENTRED),
        row("RBPF, Liu-West on all six", online(all_six), CENTRED),
    ]
    header = ["method", "true K", "largest error, %: median (worst)", "coverage", "state RMSE"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    studies = {"jak-stat": jak_stat, "repressilator": repressilator}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=list(studies))
    studies[parser.parse_args().study]()

"""The same models as mesokin takes them."""

from collections.abc import Callable

import numpy as np

import mesokin as mk
from state_space import models


def as_data(net: mk.Network, model: models.Model, ts: np.ndarray, ys: np.ndarray) -> mk.Data:
    return mk.Data(ts, {net.species[i]: y for i, y in zip(model.observed, ys.T, strict=True)})


def posed(name: str, count: int) -> tuple[mk.Network, mk.Observation, mk.Data, float | None]:
    """The network, its observation, the data at `count` times, and any added noise."""
    model, noise = models.MODELS[name](), None
    if name == "cascade":
        net = mk.Network.parse(models.cascade_text())
    else:
        net, noise = mk.models.repressilator(), 1.0
        net = net.set(dict(zip(net.species, model.start, strict=True)))
    ts, _, ys = models.simulate(model, 0, count)
    data = as_data(net, model, ts, ys)
    return net, mk.Observation(data.columns, sd=model.sd), data, noise


def likelihood(name: str, method: mk.RBPF, count: int = 100) -> tuple[Callable, mk.Network]:
    """The log-likelihood of `count` times as a function of the network and a key; the network."""
    net, seen, data, noise = posed(name, count)
    options = {"method": method, "process_noise": noise, "substeps": mk.Euler(models.DT)}
    return lambda net, key: mk.run_filter(net, seen, data, key=key, **options).log_likelihood, net


def ekf_likelihood(name: str) -> tuple[Callable, dict[str, float]]:
    """That of the continuous model, as a function of all its parameters; their values."""
    net, seen, data, noise = posed(name, 100)
    function = mk.likelihood(net, seen, data, method=mk.EKF(), process_noise=noise)
    return function, {name: float(value) for name, value in net.parameters.items()}

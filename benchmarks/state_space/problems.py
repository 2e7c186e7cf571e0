"""The same models as mesokin takes them."""

from collections.abc import Callable

import numpy as np

import mesokin as mk
from state_space import models


def as_data(net: mk.Network, model: models.Model, ts: np.ndarray, ys: np.ndarray) -> mk.Data:
    return mk.Data(ts, {net.species[i]: y for i, y in zip(model.observed, ys.T, strict=True)})


def likelihood(name: str, method: mk.RBPF, count: int = 100) -> tuple[Callable, mk.Network]:
    """The log-likelihood of `count` times as a function of the network and a key; the network."""
    model, noise = models.MODELS[name](), None
    if name == "cascade":
        net = mk.Network.parse(models.cascade_text())
    else:
        net, noise = mk.models.repressilator(), 1.0
        net = net.set(dict(zip(net.species, model.start, strict=True)))
    ts, _, ys = models.simulate(model, 0, count)
    data = as_data(net, model, ts, ys)
    seen = mk.Observation(data.columns, sd=model.sd)
    options = {"method": method, "process_noise": noise, "substeps": mk.Euler(models.DT)}
    return lambda net, key: mk.run_filter(net, seen, data, key=key, **options).log_likelihood, net

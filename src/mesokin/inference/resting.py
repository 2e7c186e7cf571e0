"""Inputs that the data hold, and the network that stands still at its conditions of t = 0."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mesokin.errors import ModelError
from mesokin.network.expression import substitute
from mesokin.network.input import Input
from mesokin.network.network import Network


def as_at_start(net: Network) -> Network:
    """The network with its inputs and its clock stopped at t = 0, and with no events."""
    structure, clock = net.structure, {"t": 0.0}
    if not (structure.clocks or structure.events):
        return net
    values = net.declared_values() | {k: u.initial_value() for k, u in net.inputs.items()}
    volume = values.pop("volume")
    return Network(
        [r if callable(r.rate) else r.with_rate(substitute(r.rate, clock)) for r in net.reactions],
        {name: value for name, value in values.items() if name not in structure.index},
        {name: values[name] for name in structure.species},
        volume,
        species=structure.species,
        formulas={name: substitute(expr, clock) for name, expr in structure.formulas.items()},
        units=structure.units,
        uncounted=structure.uncounted,
    )


def starting_inputs(
    data: Any, driven: Mapping[str, str], before: Mapping[str, Any]
) -> dict[str, float]:
    """The first value of each input column, unless `before` gives one."""
    values = {}
    for name in driven.keys() - before.keys():
        rows = np.atleast_2d(data[driven[name]])
        firsts = rows[np.arange(len(rows)), np.argmax(~np.isnan(rows), axis=1)]
        if np.ptp(firsts) > 0:
            raise ModelError(
                f"the input {name} starts at different values, so the individuals share no "
                f'stationary state: pass Experiment(data, before={{"{name}": value}})'
            )
        values[name] = float(firsts[0])
    return values


def common_inputs(
    net: Network, data: Any, driven: Mapping[str, str], *, strict: bool
) -> dict[str, Input]:
    """The input columns that have one value at each time. If `strict`, all must."""
    inputs = {}
    for name, column in driven.items():
        points = np.column_stack([np.ravel(data.ts), np.ravel(data[column])])
        ts, values = np.unique(points[~np.isnan(points).any(axis=1)], axis=0).T
        if np.all(np.diff(ts) > 0):
            kind: Any = net.inputs[name].kind if name in net.inputs else "linear"
            inputs[name] = Input(ts, values, kind)
        elif strict:
            raise ModelError(
                f"the input {name} differs between cells of one time: make an "
                f'Experiment(data, {{"{name}": value}}) of each condition, without that column'
            )
    return inputs

"""The observable and measurement tables, as an observation and its data."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mesokin.errors import unknown_name
from mesokin.formats.petab.conditions import Protocol
from mesokin.formats.petab.files import Files, Row, by_id
from mesokin.formats.petab.formulas import name_of, read_formula
from mesokin.formats.petab.parameters import SCALES
from mesokin.network.expression import Expr, call, names_in, substitute
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation

_KINDS = ("observable", "noise")
_NOISES = ("normal", "laplace", "log-normal", "log-laplace")


class Observable(NamedTuple):
    """`placeholders` has the names that each measurement fills in, by the kind of formula."""

    row: Row
    signal: Expr
    noise: str
    sd: Expr
    placeholders: dict[str, list[str]]

    @property
    def reads(self) -> set[str]:
        own = (name for names in self.placeholders.values() for name in names)
        return {*names_in(self.signal), *names_in(self.sd)}.difference(own)


def read_observables(files: Files) -> dict[str, Observable]:
    """Those that are measured."""
    rows = by_id(files.tables["observable"], "observableId")
    measured = {row.one_of("observableId", rows) for row in files.tables["measurement"]}
    return {
        key: _observable(key, row, files.version) for key, row in rows.items() if key in measured
    }


def _observable(key: str, row: Row, version: int) -> Observable:
    signal = read_formula(row, "observableFormula")
    sigma = substitute(read_formula(row, "noiseFormula"), {name_of(key): signal})
    noise = row.one_of("noiseDistribution", _NOISES[: 2 if version == 1 else None], "normal")
    if version == 1:
        base = SCALES[row.one_of("observableTransformation", SCALES, "lin")]
        noise = f"log-{noise}" if base else noise
        given = {
            kind: _numbered(f"{kind}Parameter", key, call("+", signal, sigma)) for kind in _KINDS
        }
    else:
        base, given = None, {kind: row.parts(f"{kind}Placeholders") for kind in _KINDS}
    # Observables may share the name of a placeholder, and still fill it in differently.
    own = {
        name_of(k): k if k.endswith(f"_{key}") else f"{k}_{key}" for x in given.values() for k in x
    }
    placeholders = {kind: [own[name_of(k)] for k in names] for kind, names in given.items()}
    # Ours is the sd of the natural logarithm, and for Laplace noise too it is an sd.
    factor = (base or 1.0) * (2**0.5 if noise.endswith("laplace") else 1.0)
    sd = substitute(sigma if factor == 1 else call("*", factor, sigma), own)
    return Observable(row, substitute(signal, own), noise.replace("-", ""), sd, placeholders)


def _numbered(prefix: str, key: str, expr: Expr) -> list[str]:
    found = (re.fullmatch(rf"{prefix}(\d+)_{re.escape(key)}", name) for name in names_in(expr))
    count = max((int(match[1]) for match in found if match), default=0)
    return [f"{prefix}{i}_{key}" for i in range(1, count + 1)]


class Measurements(NamedTuple):
    """`places` has the individual, the row and the observable of each line of the table."""

    observation: Observation
    data: Data
    places: Int[np.ndarray, "3 measurements"]


def read_measurements(
    rows: Sequence[Row],
    labels: Sequence[str],
    experiments: Mapping[str, Protocol],
    observables: Mapping[str, Observable],
    known: set[str],
    own: Mapping[str, float],
) -> Measurements:
    """With an individual for each experiment, whose measurements of one time share rows.

    Args:
        known: The names of the network.
        own: The parameters of the observation.
    """
    known = known | own.keys()
    for key, observable in observables.items():
        if key in known:
            raise observable.row.fault(f"{key} is the name of a species or parameter too")
        for name in observable.reads - known:
            raise observable.row.fault(unknown_name(name, known))
    keys = [row.text("observableId") for row in rows]
    times = [_time(row, experiments[label]) for row, label in zip(rows, labels, strict=True)]
    cells = [_cells(row, key, observables[key], known) for row, key in zip(rows, keys, strict=True)]
    ts, places = _arranged(labels, times, keys, list(experiments))

    filled = collections.defaultdict(list)
    for place, own_cells in zip(places, cells, strict=True):
        for name, cell in own_cells.items():
            filled[name].append((place, cell))
    columns, choices, fixed = {}, {}, {}
    for name, entries in filled.items():
        options = list(dict.fromkeys(cell for _, cell in entries))
        if len(options) == 1 and name not in observables:
            fixed[name] = options[0]
            continue
        if any(isinstance(option, str) for option in options):
            choices[name] = options
        columns[name] = np.full(ts.shape, np.nan)
        for place, cell in entries:
            columns[name][place] = options.index(cell) if name in choices else cell

    signals = {key: substitute(x.signal, fixed) for key, x in observables.items()}
    sds = {key: substitute(x.sd, fixed) for key, x in observables.items()}
    read = {name for expr in (*signals.values(), *sds.values()) for name in names_in(expr)}
    observation = Observation(
        signals,
        sd={key: call("+", sd) if isinstance(sd, float) else sd for key, sd in sds.items()},
        parameters=own,
        noise={key: x.noise for key, x in observables.items()},
        choices={name: options for name, options in choices.items() if name in read},
    )
    numbers = {key: i for i, key in enumerate(observables)}
    table = np.array([(*place, numbers[key]) for place, key in zip(places, keys, strict=True)])
    return Measurements(observation, Data(ts, columns, list(experiments), replicates=True), table.T)


def _time(row: Row, protocol: Protocol) -> float:
    start = next(time for time in protocol if time > -math.inf)
    if (time := row.value("time")) < start:
        raise row.fault(f"the time {time:g} is before the start of the experiment, at {start:g}")
    return time


def _cells(row: Row, key: str, observable: Observable, known: set[str]) -> dict[str, Expr]:
    """The measurement, and what stands for each placeholder."""
    if not math.isfinite(value := row.value("measurement")):
        raise row.fault(f"the measurement must be finite, not {value}")
    if observable.noise.startswith("log") and value <= 0:
        raise row.fault(f"{key} is on a log scale, so its measurement must be positive")
    cells: dict[str, Expr] = {key: value}
    for kind, names in observable.placeholders.items():
        parts = row.parts(column := f"{kind}Parameters")
        if len(parts) != len(names):
            raise row.fault(f"{column} has {len(parts)} entries, but {key} takes {len(names)}")
        for name, part in zip(names, parts, strict=True):
            cells[name] = cell = read_formula(row, column, part)
            if not isinstance(cell, str | float):
                raise row.fault(f"{column} takes numbers and parameters, not {part!r}")
            if isinstance(cell, str) and cell not in known:
                raise row.fault(unknown_name(cell, known, "parameter"))
    return cells


def _arranged(
    labels: Sequence[str], times: Sequence[float], keys: Sequence[str], order: Sequence[str]
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """The times of each individual's rows, and the individual and row of each measurement."""
    seen: collections.Counter = collections.Counter()
    slots: dict[str, dict[tuple[float, int], int]] = {label: {} for label in order}
    wanted = []
    for label, time, key in zip(labels, times, keys, strict=True):
        wanted.append((time, seen[label, time, key]))
        seen[label, time, key] += 1
        slots[label][wanted[-1]] = 0
    ts = np.full((len(order), max(map(len, slots.values()))), np.nan)
    for i, own in enumerate(slots.values()):
        for j, slot in enumerate(sorted(own)):
            ts[i, j], own[slot] = slot[0], j
    individuals = {label: i for i, label in enumerate(order)}
    return ts, [(individuals[k], slots[k][slot]) for k, slot in zip(labels, wanted, strict=True)]

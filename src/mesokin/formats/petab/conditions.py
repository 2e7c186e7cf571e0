"""The condition and experiment tables, as the periods of each experiment."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mesokin.formats.petab.files import Files, Row, by_id
from mesokin.formats.petab.formulas import name_of, read_formula
from mesokin.network.expression import Expr, names_in, substitute
from mesokin.network.network import Network


class Change(NamedTuple):
    row: Row
    value: Expr


Changes = dict[str, Change]
# The changes at each time, in order.
Protocol = dict[float, Changes]


def read_experiments(files: Files) -> tuple[dict[str, Protocol], list[str]]:
    """Those that have measurements, by their labels, and the label of each measurement."""
    return (_of_version_1 if files.version == 1 else _of_version_2)(files)


def _of_version_1(files: Files) -> tuple[dict[str, Protocol], list[str]]:
    conditions: dict[str, Changes] = {}
    for row in files.tables["condition"]:
        targets = (k for k in row.cells if k not in ("conditionId", "conditionName") and k)
        changes = {
            name_of(k): Change(row, read_formula(row, k)) for k in targets if row.text(k, "")
        }
        conditions.setdefault(row.text("conditionId"), {}).update(changes)
    for file in {row.file for row in files.tables["condition"]}:
        by_id((row for row in files.tables["condition"] if row.file == file), "conditionId")
    experiments, labels = {}, []
    for row in files.tables["measurement"]:
        during = row.one_of("simulationConditionId", conditions)
        before = row.one_of("preequilibrationConditionId", conditions, "")
        labels.append(f"{during} after {before}" if before else during)
        earlier = {-math.inf: conditions[before]} if before else {}
        experiments[labels[-1]] = earlier | {0.0: conditions[during]}
    return experiments, labels


def _of_version_2(files: Files) -> tuple[dict[str, Protocol], list[str]]:
    conditions: dict[str, Changes] = {}
    for row in files.tables["condition"]:
        change = {name_of(row.text("targetId")): Change(row, read_formula(row, "targetValue"))}
        _add(conditions.setdefault(row.text("conditionId"), {}), change, row)
    experiments: dict[str, Protocol] = {"": {}}
    for row in files.tables["experiment"]:
        if (time := row.value("time")) == math.inf:
            raise row.fault("time must be a number or -inf")
        changes = experiments.setdefault(row.text("experimentId"), {}).setdefault(time, {})
        _add(changes, conditions.get(row.one_of("conditionId", conditions, ""), {}), row)
    labels = [row.one_of("experimentId", experiments, "") for row in files.tables["measurement"]]
    for protocol in experiments.values():
        if max(protocol, default=-math.inf) == -math.inf:
            protocol[0.0] = {}
    return {label: dict(sorted(experiments[label].items())) for label in labels}, labels


def _add(changes: Changes, more: Changes, row: Row) -> None:
    for target in changes.keys() & more.keys():
        raise row.fault(f"{target} is set twice at one time")
    changes.update(more)


def all_changes(experiments: Mapping[str, Protocol]) -> Iterator[tuple[str, Change]]:
    for protocol in experiments.values():
        for changes in protocol.values():
            yield from changes.items()


def as_periods(protocol: Protocol, net: Network, version: int) -> dict[float, dict[str, Expr]]:
    periods = {t: {k: x.value for k, x in changes.items()} for t, changes in protocol.items()}
    if version == 1 and -math.inf in periods:
        periods[0.0] = _with_own_parameters(net, periods[-math.inf], periods[0.0])
    return periods


def _with_own_parameters(
    net: Network, before: Mapping[str, Expr], during: Mapping[str, Expr]
) -> dict[str, Expr]:
    """In version 1 only the state outlasts a pre-equilibration: parameters are set afresh.

    So one that only the earlier condition gives returns to the model's value, and one that is
    derived from parameters follows them.
    """
    structure, declared = net.structure, net.declared_values()
    fixed = {*structure.constants} - {*structure.assigned}
    lapsed = (k for k in before if k in fixed and k not in during and k not in structure.derived)
    changes = {name: float(declared[name]) for name in lapsed} | dict(during)  # pyright: ignore[reportArgumentType]
    for name in structure.evaluation_order:
        if name in fixed and name not in changes:
            read = {*names_in(expr := structure.derived[name])}
            if read <= fixed and (name in before or not read.isdisjoint(changes)):
                changes[name] = substitute(expr, changes)
    return changes

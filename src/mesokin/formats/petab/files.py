"""The files of a problem, as rows that know where they stand, and the `petab` package's verdict."""

import contextlib
import csv
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mesokin.errors import ModelError, listing, unknown_name

_KINDS = ("parameter", "observable", "measurement", "condition", "experiment", "mapping")


class Row(NamedTuple):
    """Rows count as in a spreadsheet, where the header is row 1."""

    file: Path
    number: int
    cells: Mapping[str, str]

    def fault(self, cause: object) -> ModelError:
        return ModelError(f"{self.file}, row {self.number}: {cause}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Say of any error that it is this row's."""
        try:
            yield
        except ModelError as error:
            raise self.fault(error) from None

    def text(self, column: str, default: str | None = None) -> str:
        """Without a `default`, the cell must be filled."""
        if (cell := self.cells.get(column, "")).lower() not in ("", "nan"):
            return cell
        if default is None:
            raise self.fault(f"{column} is {'empty' if column in self.cells else 'not a column'}")
        return default

    def value(self, column: str, default: float | None = None) -> float:
        cell = self.text(column, None if default is None else str(default))
        try:
            return float(cell)
        except ValueError:
            raise self.fault(f"{column} must be a number, not {cell!r}") from None

    def one_of(self, column: str, known: Any, default: str | None = None) -> str:
        if (cell := self.text(column, default)) not in known and cell != default:
            raise self.fault(unknown_name(cell, known, column))
        return cell

    def parts(self, column: str) -> list[str]:
        """The entries of a cell that lists several."""
        return [part.strip() for part in self.text(column, "").split(";") if part.strip()]


class Files(NamedTuple):
    path: Path
    version: int
    model: Path
    tables: dict[str, list[Row]]


def by_id(rows: Iterable[Row], column: str) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in rows:
        if (first := found.setdefault(row.text(column), row)) is not row:
            raise row.fault(f"{column} {row.text(column)} is in row {first.number} already")
    return found


def as_number(text: str) -> float | None:
    try:
        return None if math.isnan(number := float(text)) else number
    except ValueError:
        return None


def read_files(path: Path) -> Files:
    """All that the YAML file names. Only files on this computer are read."""
    try:
        import yaml
        from petab.v1.yaml import validate_yaml_syntax
    except ImportError:
        raise ImportError("PEtab needs a further package: pip install petab") from None
    try:
        index = yaml.safe_load(read_text(path))
        if not (isinstance(index, dict) and "format_version" in index):
            raise ModelError("it has no format_version: pass the YAML file of a PEtab problem")
        if (version := str(index["format_version"]).split(".")[0]) not in ("1", "2"):
            raise ModelError(f"version {index['format_version']} of PEtab is not supported")
        _refuse_extensions(index)
        validate_yaml_syntax(index)
        listed, model = _of_version_1(index) if version == "1" else (index, _only_model(index))
    except FileNotFoundError:
        raise
    except Exception as error:  # those of YAML and of its schema have no common base
        raise ModelError(f"{path}: {str(error).splitlines()[0]}") from None
    paths = {kind: [_beside(path, x) for x in listed.get(f"{kind}_files") or ()] for kind in _KINDS}
    tables = {kind: [row for x in own for row in _rows(x)] for kind, own in paths.items()}
    if not tables["measurement"]:
        raise ModelError(f"{path}: the problem has no measurements")
    return Files(path, int(version), _beside(path, model), tables)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (UnicodeDecodeError, IsADirectoryError):
        raise ModelError(f"{path} is not a file of UTF-8 text") from None


def _refuse_extensions(index: dict[str, Any]) -> None:
    extensions = index.get("extensions") or {}
    if needed := [name for name, own in extensions.items() if own.get("required", True)]:
        raise ModelError(f"the PEtab extension {listing(needed)} is not supported")


def _of_version_1(index: dict[str, Any]) -> tuple[dict[str, Any], str]:
    problem, *others = index["problems"]
    if others or len(problem["sbml_files"]) != 1:
        raise ModelError("several models in one problem are not supported: load each by itself")
    given = index["parameter_file"]
    listed = {**problem, "parameter_files": [given] if isinstance(given, str) else given}
    return listed, problem["sbml_files"][0]


def _only_model(index: dict[str, Any]) -> str:
    model, *others = index["model_files"].values()
    if others:
        raise ModelError("several models in one problem are not supported: load each by itself")
    if model["language"] != "sbml":
        raise ModelError(f"models in {model['language']} are not supported: export it as SBML")
    return model["location"]


def _beside(index: Path, name: str) -> Path:
    if "://" in name:
        raise ModelError(f"{index}: addresses are not supported: download {name} and name the file")
    if not (path := index.parent / name).is_file():
        raise ModelError(f"{index}: there is no file {path}")
    return path


def _rows(path: Path) -> Iterator[Row]:
    lines = csv.reader(read_text(path).splitlines(), delimiter="\t")
    header = [cell.strip() for cell in next(lines, [])]
    for cells in lines:
        row = Row(path, lines.line_num, dict(zip(header, map(str.strip, cells), strict=False)))
        if any(map(str.strip, cells[len(header) :])):
            raise row.fault(f"it has {len(cells)} cells, but the header has {len(header)}")
        if any(row.cells.values()):
            yield row._replace(cells=dict.fromkeys(header, "") | dict(row.cells))


def validate(files: Files) -> None:
    """Raise for what `petab` finds. It names no rows, so it comes after the reading of ours."""
    try:
        faults = list((_faults_of_version_1 if files.version == 1 else _faults_of_version_2)(files))
    except (ValueError, KeyError, AssertionError, NotImplementedError) as error:
        faults = [(files.path, error)]
    for file, cause in faults:
        raise ModelError(f"{file}: not valid PEtab: {' '.join(str(cause).split())}")


def _faults_of_version_1(files: Files) -> Iterator[tuple[Path, object]]:
    """Its `lint_problem` only logs them, and spends seconds on the table of plots."""
    from petab.v1 import Problem, lint

    problem: Any = Problem.from_yaml(files.path)
    model, conditions, parameters = problem.model, problem.condition_df, problem.parameter_df
    observables, measurements = problem.observable_df, problem.measurement_df
    for kind, check, arguments in (
        ("condition", lint.check_condition_df, (conditions, model, observables)),
        ("observable", lint.check_observable_df, (observables,)),
        ("measurement", lint.check_measurement_df, (measurements, observables)),
        (
            "parameter",
            lint.check_parameter_df,
            (parameters, model, observables, measurements, conditions),
        ),
    ):
        try:
            check(*arguments)  # pyright: ignore[reportArgumentType]
        except AssertionError as error:
            yield next((row.file for row in files.tables[kind]), files.path), error


def _faults_of_version_2(files: Files) -> Iterator[tuple[Path, object]]:
    from petab.v2 import Problem, lint

    for issue in Problem.from_yaml(files.path).validate():
        if issue.level >= lint.ValidationIssueSeverity.ERROR:
            yield files.path, issue.message

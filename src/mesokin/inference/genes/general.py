"""The costs of genes by the likelihood that `fit` uses, which is slower and takes any network."""

import dataclasses
from typing import Any

import numpy as np

from mesokin.errors import SolveError, TooLargeError
from mesokin.inference.genes.points import (
    MOST_STATES,
    TOO_LARGE,
    Genes,
    Numbers,
    Points,
    Resolution,
    Vectors,
)
from mesokin.inference.genes.table import Cells, Counts
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.objective import CHOOSING, OUTGROWN, Objective, set_up
from mesokin.network.expression import call
from mesokin.network.network import Network, kinetics_of
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.process.driver import Visible

# Columns whose names no network is likely to have.
_COUNT, _CAPTURE = "count_of_the_cell", "capture_of_the_cell"
# The likelihood does not say how far off it is on too few states, only that it may matter.
_OUTGROWN_ERROR = 1.0


@dataclasses.dataclass(frozen=True)
class GeneralProblem:
    """`unknowns` are the arguments `free`, `bounds` and `priors` of a fit."""

    net: Network
    name: str
    cells: Cells
    options: LikelihoodOptions
    unknowns: tuple[Any, Any, Any]

    def costs(self, counts: Counts, driver: Visible) -> tuple["GeneralCosts", list[str]]:
        """And why each gene has none, or an empty text."""
        objectives, faults = {}, [""] * len(counts)
        for i, row in enumerate(counts):
            try:
                objectives[i] = self._objective(row)
            except TooLargeError:
                faults[i] = TOO_LARGE
            except SolveError as error:
                faults[i] = f"failed: {error.cause}"
        return GeneralCosts(objectives, np.zeros((len(counts), 1), int), driver), faults

    def _objective(self, counts: np.ndarray) -> Objective:
        (times, capture), net, signal = self.cells, self.net, self.name
        if np.nanmax(counts / capture) > MOST_STATES:
            raise TooLargeError(TOO_LARGE)
        if signal in net.species:
            per_unit = kinetics_of(net).molecules_per_unit[net.structure.index[signal]]
            signal = call("*", float(per_unit), signal)
        times = np.zeros(len(counts)) if times is None else times.clip(0)
        order = np.argsort(times, stable=True)
        columns = {_COUNT: counts[order]}
        noise: dict[str, Any] = {}
        if capture.min() < 1:
            columns[_CAPTURE] = capture[order]
            noise = {"noise": "binomial", "probability": _CAPTURE}
        data = Data(times[order], columns, replicates=True)
        observation = Observation({_COUNT: signal}, **noise)
        with CHOOSING:
            return Objective(*set_up(net, observation, data, self.options, *self.unknowns))


@dataclasses.dataclass(frozen=True)
class GeneralCosts:
    """A gene's points share its states. A resolution only counts the times that they changed."""

    objectives: dict[int, Objective]
    coarsest: Resolution
    driver: Visible

    def __call__(self, gene: Genes, x: Vectors, resolution: Resolution) -> Points:
        points = Points.unknown(gene, x, resolution)
        for i, number in enumerate(gene):
            own = self.objectives[number](x[i])
            points.cost[i], points.log_likelihood[i] = own.cost, own.log_likelihood
            points.gradient[i], points.information[i] = own.gradient, own.information
            points.errors[i], points.possible[i] = _OUTGROWN_ERROR * (own.status in OUTGROWN), True
            self.driver.count(0)
        return points.checked()

    def finer(self, points: Points, allowed: Numbers) -> Resolution:
        pairs = zip(points.gene, points.x, strict=True)
        changed = np.array([self.objectives[number].choose(x) for number, x in pairs])
        # Another point of the same gene may just have made the choice for this one.
        return points.resolution + np.isin(points.gene, points.gene[changed])[:, None]

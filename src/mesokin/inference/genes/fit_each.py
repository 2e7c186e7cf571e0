"""The call that fits one network to each gene of a table."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.inference.genes.banded import BandedProblem
from mesokin.inference.genes.general import GeneralProblem
from mesokin.inference.genes.networks import is_banded
from mesokin.inference.genes.result import GeneFits
from mesokin.inference.genes.rows import columns_of, row_of, status_row
from mesokin.inference.genes.search import Search, estimate
from mesokin.inference.genes.table import Cells, read_counts
from mesokin.inference.intervals.quantiles import normal_reach
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.experiment import with_values
from mesokin.inference.likelihoods.start import read_start
from mesokin.inference.transform import ParameterTransform, unknowns_of
from mesokin.master.equation import MasterEquation
from mesokin.network.network import Network
from mesokin.process.arguments import Sampling, as_count, as_sampling, require_network
from mesokin.process.cycles import follows_the_clock
from mesokin.process.devices import available_threads
from mesokin.process.driver import Visible, is_plain
from mesokin.process.population import Start
from mesokin.process.rounding import warn_if_totals_round

# A thread takes at most so many genes and so many counts at a time, which bounds the memory.
_MOST_GENES, _MOST_COUNTS = 512, 2**20
# Several lots for each thread even out their work. But every lot takes some hundred steps in
# Python, which for genes at rest is as long as solving a hundred of them.
_LOTS_PER_THREAD, _FEWEST_AT_REST = 4, 256


def fit_each(
    net: Network,
    species: str,
    counts: Any,
    *,
    free: Iterable[str] | str,
    method: Any = None,
    start: Start = None,
    capture: Any = 1.0,
    times: Any = None,
    sampling: Sampling | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    priors: Mapping[str, Any] | None = None,
    starts: int = 3,
    level: float = 0.95,
    max_steps: int = 300,
) -> GeneFits:
    """Fit a network to each gene of a table of counts, by maximum likelihood.

    ```python
    fits = fit_each(net, "M", counts, free=["kon", "koff", "rate"], start="stationary", capture=0.1)
    fits["Gal10"], fits.to_dataframe()
    ```

    Args:
        net: The network of one gene.
        species: The species, or the formula, whose molecules were counted.
        counts: Cells by genes: a DataFrame, AnnData, or a dense or sparse array. NaN is missing.
        free: The parameters that each gene has its own values of.
        method: `MasterEquation()`, which is the default.
        start: Where cells are at t = 0, as in `fit`: usually `"stationary"`.
        capture: The chance that a molecule is counted: a number, one for each cell, or the name of
            a column of the DataFrame or of AnnData's `obs`.
        times: When each cell was measured, given like `capture`. By default it is the column
            `time`, and without one the cells are at rest.
        sampling: Which dividing cells were measured, as in `fit`.
        bounds: `(low, high)` for some names. What starts positive otherwise stays positive.
        priors: A range or a NumPyro distribution for some names, which joins the likelihood.
        starts: The descents for each gene, from the best of some points around the model's values.
        level: That of the intervals.
        max_steps: The most steps of a descent.
    """
    import pandas as pd

    options = _checked_options(net, species, method, start, sampling)
    if not 0 < level < 1:
        raise ModelError(f"level must be between 0 and 1, such as 0.95, not {level}")
    table, transform = read_counts(counts, times, capture), _transform(net, free, bounds, priors)
    starts, max_steps = as_count(starts, "starts"), as_count(max_steps, "max_steps")
    search = Search(transform, starts, max_steps, normal_reach(level))
    # A derived value gives way to its number here, which changes the network's structure.
    net = with_values(net, transform.values(transform.start))
    problem = _problem(net, species, table.cells, options, transform, bounds, priors)

    def fitted(genes: slice) -> list[dict[str, Any]]:
        values, faults = table.counts(genes)
        (usable,) = np.nonzero(faults == "")
        costs, faults[usable] = problem.costs(values[usable], driver)
        rows = list(map(status_row, faults))
        if len(chosen := np.flatnonzero(faults[usable] == "")):
            found = estimate(costs, chosen, search)
            for i, place in enumerate(usable[chosen]):
                rows[place] = row_of(found, i, transform, net.structure, species)
        driver.count(len(rows))
        return rows

    total, columns = len(table.genes), pd.Index(columns_of(transform.names))
    size = _lot_size(problem, total)
    with Visible("fitting genes", total) as driver:
        lots = driver.each(fitted, [slice(i, i + size) for i in range(0, total, size)])
        frames = [pd.DataFrame(rows, columns=columns) for rows in lots]
    whole = pd.concat(frames).set_axis(table.genes)
    return GeneFits(net, whole, transform.names, level, table.labels)


def _checked_options(
    net: Network, species: str, method: Any, start: Start, sampling: Sampling | None
) -> LikelihoodOptions:
    require_network(net)
    if not is_plain(net):
        raise ModelError("fit_each chooses states as it goes, so call it outside jit and vmap")
    if not (isinstance(species, str) and species in net.structure.outputs):
        shown = species if isinstance(species, str) else type(species).__name__
        raise unknown_name(shown, net.structure.outputs, "species or formula")
    if not (method is None or (isinstance(method, MasterEquation) and method.states is None)):
        raise ModelError(
            "fit_each takes method=MasterEquation(), without states: for any other, call fit for "
            "each gene"
        )
    as_sampling(sampling, net.structure, at_rest=read_start(start, None)[1])
    return LikelihoodOptions(MasterEquation(), start, sampling=sampling)


def _transform(net: Network, free: Any, bounds: Any, priors: Any) -> ParameterTransform:
    unknowns = unknowns_of([net], free, bounds, priors)
    if unknowns.weights is not None:
        raise ModelError("fit_each estimates named parameters: for weights, call fit for each gene")
    columns = columns_of(unknowns.names)
    if twice := [name for name in unknowns.names if columns.count(name) > 1]:
        raise ModelError(f"the result has a column {listing(twice)} of its own: rename that name")
    return ParameterTransform(unknowns)


def _problem(
    net: Network,
    species: str,
    cells: Cells,
    options: LikelihoodOptions,
    transform: ParameterTransform,
    bounds: Any,
    priors: Any,
) -> BandedProblem | GeneralProblem:
    start, structure, times = options.start, net.structure, cells.times
    stationary = isinstance(start, str)
    if start is None and (times is None or times.max() <= 0):
        raise ModelError(
            "every cell is measured at t = 0, where all have the initial values: for cells at "
            'rest, pass start="stationary", and otherwise times='
        )
    if times is None and follows_the_clock(structure):
        raise ModelError("the network changes along time, so each cell needs a time: pass times=")
    if times is not None and times.min() < 0 and not stationary:
        raise ModelError('only cells at rest can be measured before t = 0: pass start="stationary"')
    # The states hold molecules, so they must not follow what is estimated.
    counted = structure.reads([*structure.species, "volume"]) | {*structure.species, "volume"}
    fixed_start = (stationary or start is None) and counted.isdisjoint(transform.names)
    if not (fixed_start and is_banded(structure, species, stationary)):
        return GeneralProblem(net, species, cells, options, (transform.names, bounds, priors))
    warn_if_totals_round(net)
    return BandedProblem(net, species, cells, stationary, transform)


def _lot_size(problem: BandedProblem | GeneralProblem, genes: int) -> int:
    if isinstance(problem, GeneralProblem):
        return 1
    share = math.ceil(genes / available_threads())
    size = math.ceil(share / _LOTS_PER_THREAD)
    if problem.model.course is None:
        size = max(size, min(share, _FEWEST_AT_REST))
    return max(min(size, _MOST_GENES, _MOST_COUNTS // len(problem.capture)), 1)

"""The master equation of a `Model` on a box of counts, in NumPy and SciPy alone.

Neither solver subtracts probabilities, so both keep their digits on a switch and in a far tail.
"""

import re

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph
from scipy.stats import poisson

# The share of an answer that the edge of the box may account for.
NEGLIGIBLE = 1e-7


def evaluate(expression, names):
    return eval(expression.replace("^", "**"), {"max": np.maximum}, dict(names))


class Box:
    """All states up to `largest`, before and after the event has assigned its parameter."""

    def __init__(self, model, largest):
        self.model, self.species = model, list(largest)
        assigned = model.event.assignments if model.event else {}
        self.switched = {
            k: evaluate(v, model.values) for k, v in assigned.items() if k not in largest
        }
        self.shape = (*(int(x) + 1 for x in largest.values()), 1 + bool(self.switched))
        self.states = np.indices(self.shape).reshape(len(self.shape), -1)
        self.size = self.states.shape[1]
        self.first = self.index(np.array([[model.values.get(k, 0)] for k in largest] + [[0]]))[0]

    def names(self, states):
        values = self.model.values | dict(zip(self.species, states.astype(float), strict=False))
        return values | {k: np.where(states[-1], v, values[k]) for k, v in self.switched.items()}

    def index(self, states):
        """The number of each state, or `size` for one outside the box."""
        inside = np.all(states < np.array(self.shape)[:, None], axis=0)
        numbers = np.ravel_multi_index(states.astype(int), self.shape, mode="clip")
        return np.where(inside, numbers, self.size)

    def after_event(self, states):
        names, new = self.names(states), states.copy()
        for name, value in self.model.event.assignments.items():
            if name in self.species:
                new[self.species.index(name)] = evaluate(value, names)
        new[-1] = bool(self.switched)
        return new

    def counts(self, side):
        terms = {name: int(n or 1) for n, name in re.findall(r"(\d*) ?([A-Za-z]\w*)", side)}
        return np.array([[terms.get(name, 0)] for name in self.species] + [[0]])

    def rates(self):
        """The rate from each state to each other. The last row and column are the outside."""
        names, event, parts = self.names(self.states), self.model.event, []
        for line in self.model.reactions:
            left, arrow, right, law = re.fullmatch(r"(.*) ([-=]>) (.*?), (.*)", line).groups()
            used, rate = self.counts(left), evaluate(law, names) * np.ones(self.size)
            for row in range(len(used)) if arrow == "->" else ():
                for taken in range(used[row, 0]):
                    rate = rate * np.maximum(self.states[row] - taken, 0)
            new = self.states - used + self.counts(right)
            if event and not event.condition.startswith("t "):
                fires = evaluate(event.condition, self.names(new)) & ~evaluate(
                    event.condition, names
                )
                new = np.where(fires, self.after_event(new), new)
            (where,) = np.nonzero((rate > 0) & (new >= 0).all(axis=0))
            parts.append((rate[where], where, self.index(new[:, where])))
        rate, source, target = map(np.concatenate, zip(*parts, strict=True))
        return sp.csr_array((rate, (source, target)), shape=(self.size + 1,) * 2)


def grown(largest):
    return {name: x if x == 1 else 1.3 * x for name, x in largest.items()}


def stationary(model):
    """The mean and variance of each species, without the event."""
    model, largest = model._replace(event=None), model.largest
    while True:
        box = Box(model, largest)
        every = box.rates()
        kept = csgraph.breadth_first_order(every[:-1, :-1], box.first, return_predecessors=False)
        kept = kept[csgraph.reverse_cuthill_mckee(every[kept][:, kept])]
        p = _balance(every[kept][:, kept].tocoo())
        if p @ every[kept][:, [box.size]].toarray()[:, 0] < 1e-5 * NEGLIGIBLE:
            counts = dict(zip(box.species, box.states[:, kept], strict=False))
            return {k: (p @ x, p @ (x - p @ x) ** 2) for k, x in counts.items()}
        largest = grown(largest)


def _balance(rates):
    """The elimination of Grassmann, Taksar and Heyman, within the band."""
    size, width = rates.shape[0], int(np.abs(rates.row - rates.col).max())
    band = np.zeros(size * (2 * width + 1))
    # A view that is indexed like the whole matrix, and valid near its diagonal.
    a = np.lib.stride_tricks.as_strided(band[width:], (size, size), (16 * width, 8))
    a[rates.row, rates.col] = rates.data
    for k in range(size - 1, 0, -1):
        near = slice(max(k - width, 0), k)
        a[near, k] /= a[k, near].sum()
        a[near, near] += a[near, k, None] * a[k, near]
    p = np.ones(size)
    for k in range(1, size):
        near = slice(max(k - width, 0), k)
        p[k] = p[near] @ a[near, k]
        if p[k] > 1e100:
            p[: k + 1] /= p[k]
    return p / p.sum()


def _follow(box, t_max, stopped):
    """The probability of each state and of the outside at `t_max`, with no way out of `stopped`."""
    event, stopped = box.model.event, np.append(stopped, True)
    rates = sp.diags_array(~stopped * 1.0) @ box.rates()
    p, spans = np.eye(1, box.size + 1, box.first)[0], [t_max]
    if event and event.condition.startswith("t "):
        at = evaluate(event.condition.split(">= ")[1], box.model.values)
        spans = [at, t_max - at]
    for number, span in enumerate(spans):
        if number:
            target = np.where(
                stopped[:-1], np.arange(box.size), box.index(box.after_event(box.states))
            )
            p = np.bincount(np.append(target, box.size), p)
        kept = np.isfinite(csgraph.dijkstra(rates, indices=np.flatnonzero(p), min_only=True))
        p[kept] = _uniformised(rates[kept][:, kept], p[kept], span)
    return p


def _uniformised(rates, p, span):
    leaving = rates.sum(axis=1)
    fastest = leaving.max()
    step = ((rates + sp.diags_array(fastest - leaving)) / fastest).T.tocsr()
    mean, total = fastest * span, np.zeros_like(p)
    for weight in poisson.pmf(np.arange(int(mean + 12 * mean**0.5 + 60)), mean):
        total += weight * p
        p = step @ p
    return total


def rare_event(model, t_max, about):
    """A threshold of X that is reached by `t_max` with roughly that chance, and the exact chance."""
    box = Box(model, model.largest | {"X": 1.5 * model.largest["X"] + 60})
    x = box.states[box.species.index("X")]
    at_end = np.bincount(x, _follow(box, t_max, x == x.max())[:-1])
    threshold = int(np.sum(np.cumsum(at_end[::-1]) > about / 10))
    largest = model.largest | {
        "X": threshold + model.values.get("dose", 0) + model.values.get("later", 0) + 5
    }
    while True:
        box = Box(model, largest)
        reached = box.states[box.species.index("X")] >= threshold
        p = _follow(box, t_max, reached)
        if p[-1] <= 100 * NEGLIGIBLE * p[:-1][reached].sum():
            return threshold, p[:-1][reached].sum()
        largest = grown(largest)

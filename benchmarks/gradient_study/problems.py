"""Five networks, each along time and at rest, in a form that every estimator can read."""

from typing import NamedTuple

import numpy as np

# As many as `stationary` takes.
SAMPLES = 256


class Step(NamedTuple):
    """Mass action or, with a `repressor`, its constant over 1 + (repressor / `half`)^2."""

    equation: str
    constant: float
    repressor: str | None = None
    half: float = 1.0


class Problem(NamedTuple):
    """The mean and variance of `output`: at the time `end` or, if that is None, at rest."""

    steps: list[Step]
    initial: dict[str, int]
    output: str
    end: float | None
    timing: tuple[float, float]

    @property
    def logs(self) -> np.ndarray:
        """What the gradient is by: the logarithm of each reaction's constant."""
        return np.log([step.constant for step in self.steps])

    @property
    def ts(self) -> np.ndarray:
        burn_in, duration = self.timing
        return np.array([self.end]) if self.end else burn_in + np.linspace(0, duration, SAMPLES)

    def network(self):
        import mesokin as mk

        lines = [
            f"{step.equation.replace('->', '=>')}, k{j} / (1 + ({step.repressor} / {step.half})^2)"
            if step.repressor
            else f"{step.equation}, k{j}"
            for j, step in enumerate(self.steps)
        ]
        constants = {f"k{j}": step.constant for j, step in enumerate(self.steps)}
        return mk.Network.parse("\n".join(lines), constants, self.initial)


def _gene(name, repressor, rates):
    transcription, translation, *decay = rates
    m, p = f"M{name}", f"P{name}"
    return [
        Step(f"0 -> {m}", transcription, repressor, 100.0),
        Step(f"{m} -> {m} + {p}", translation),
        *(Step(f"{x} -> 0", k) for x, k in zip((m, p), decay, strict=True)),
    ]


def _steps(text):
    return [Step(equation, float(k)) for equation, k in (x.split(",") for x in text.split("; "))]


_FEW = "G -> G + P, 10; G + P -> B, 0.5; B -> G + P, 1; P -> 0, 1; 2 P -> 0, 0.1"
_ENZYME = "0 -> S, 10; S + E -> C, 1; C -> S + E, 20; C -> E, 2"
_TOGGLE = [Step("0 -> A", 36.0, "B", 12.0), Step("0 -> B", 36.0, "A", 12.0)]
_RING = [x for i in range(4) for x in _gene(i, f"P{(i - 1) % 4}", (3.0, 2.0, 0.5, 0.1))]
_NETWORKS = {
    "Feedback gene": Problem(_gene("", "P", (2.0, 2.0, 0.2, 0.02)), {}, "P", 100.0, (150, 800)),
    "Few molecules": Problem(_steps(_FEW), {"G": 1}, "P", 4.0, (5, 30)),
    "Bimodal toggle": Problem(
        [*_TOGGLE, *_steps("A -> 0, 1; B -> 0, 1")], {"A": 30, "B": 4}, "A", 20.0, (100, 500)
    ),
    "Stiff enzyme": Problem(_steps(_ENZYME), {"E": 10}, "S", 15.0, (50, 250)),
    "Ring of 16 reactions": Problem(_RING, {}, "P3", 40.0, (200, 500)),
}
PROBLEMS = {
    f"{name}, {when}": problem._replace(end=end)
    for name, problem in _NETWORKS.items()
    for when, end in (("along time", problem.end), ("at rest", None))
}

"""Two Euler-Maruyama models, written for NumPy and JAX alike so that every filter gets the same."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

DT, SUBSTEPS = 0.1, 5
V, K = (150.0, 80.0, 100.0), (50.0, 40.0, 60.0)
STAGES = 30
STAGE_LEVEL, FEEDBACK = 200.0, 200.0


class Model(NamedTuple):
    """`step(xp, x, normals)` moves a batch of states by DT. Noise on the `observed` has sd `sd`."""

    step: Callable
    noises: int
    start: np.ndarray
    observed: np.ndarray
    sd: float


def repressilator(thresholds: tuple[float, ...] = K) -> Model:
    """R1-R3 and P1-P3, with unit process variance per unit time. All six are observed."""
    cubes = np.array(thresholds) ** 3

    def step(xp, x, normals):
        mrna, protein = x[..., :3], x[..., 3:]
        repressor = xp.maximum(protein[..., np.array([1, 2, 0])], 0.0)
        made = np.array(V) * cubes / (cubes + repressor * repressor * repressor)
        drift = xp.concatenate([made - mrna, np.array([1.0, 2.0, 3.0]) * mrna - protein], axis=-1)
        return x + DT * drift + DT**0.5 * normals

    return Model(step, 6, np.full(6, 0.5), np.arange(6), 1.0)


def cascade() -> Model:
    """Each species turns into the next, and the last represses the inflow: Langevin noise.

    Every sixth species is observed, with an sd of 5% of its level.
    """

    def step(xp, x, normals):
        last = xp.maximum(x[..., -1:], 0.0)
        inflow = 2 * STAGE_LEVEL * FEEDBACK**2 / (FEEDBACK**2 + last * last)
        rates = xp.concatenate([inflow, x], axis=-1)
        firings = DT * rates + xp.sqrt(DT * xp.maximum(rates, 0.0)) * normals
        return x + firings[..., :-1] - firings[..., 1:]

    return Model(step, STAGES + 1, np.full(STAGES, STAGE_LEVEL), np.arange(5, STAGES, 6), 10.0)


def cascade_text() -> str:
    """The same as a network."""
    lines = [f"species {', '.join(f'X{i}' for i in range(1, STAGES + 1))}"]
    lines += [f"0 => X1, inflow * K^2 / (K^2 + X{STAGES}^2)", f"X{STAGES} -> 0, k"]
    lines += [f"X{i} -> X{i + 1}, k" for i in range(1, STAGES)]
    lines += [f"X{i} = {STAGE_LEVEL}" for i in range(1, STAGES + 1)]
    return "\n".join([*lines, f"inflow = {2 * STAGE_LEVEL}", f"K = {FEEDBACK}", "k = 1"])


MODELS = {"repressilator": repressilator, "cascade": cascade}


def simulate(model: Model, seed: int, count: int = 100, start: np.ndarray | None = None) -> tuple:
    """The times, the true states and the measurements."""
    rng, x, states = np.random.default_rng(seed), model.start if start is None else start, []
    for _ in range(count):
        for _ in range(SUBSTEPS):
            x = model.step(np, x, rng.normal(size=model.noises))
        states.append(x)
    signals = np.array(states)[:, model.observed]
    ts = DT * SUBSTEPS * np.arange(1, count + 1)
    return ts, np.array(states), signals + model.sd * rng.normal(size=signals.shape)


def log_density(model: Model, x, y):
    """Of the measurement `y`, for a batch of states."""
    squares = (((x[..., model.observed] - y) / model.sd) ** 2).sum(axis=-1)
    return -(squares + len(model.observed) * np.log(2 * np.pi * model.sd**2)) / 2

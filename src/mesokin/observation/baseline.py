"""Time courses that begin before t = 0, as a baseline before a stimulus does.

A filter then begins at an individual's first time. That is the same as beginning at t = 0 only if
the cells rest until then.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.network.network import Network
from mesokin.network.state import UNCHANGED, State
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.observation.data import Data
from mesokin.observation.wiring import Wiring
from mesokin.process.population import Population, Start
from mesokin.process.starts import Equilibrated

SHIFT = "or shift the times so that the first is 0"
# At rest, what makes a species and what removes it differ by less than this fraction.
_IMBALANCE = 1e-3


def with_first_inputs(model: Any, data: Data, wiring: Wiring) -> Any:
    """With each parameter that follows a column at the one value that it has before t = 0."""
    values = {}
    for name, column in wiring.inputs if isinstance(model, Network) and not is_traced(data) else ():
        early = np.asarray(data[column])[np.asarray(data.ts) < 0]
        known = np.unique(early[~np.isnan(early)])
        if len(known) != 1:
            raise ModelError(
                f"cells rest until t = 0, so the input {column} needs one value before then: "
                f"give it one, {SHIFT}"
            )
        values[name] = float(known[0])
    return model.set(values) if values else model


def require_resting_start(model: Any, start: Start, data: Data) -> None:
    """Refuse a `start` that the model would leave before t = 0."""
    cells = Population.of(start)
    parts = cells.parts(model.structure) if isinstance(model, Network) else []
    if not any(isinstance(part, Equilibrated) for part in parts):
        raise ModelError(
            "the time courses begin before t = 0, where the model starts: let the cells rest until "
            f'then, with start="stationary" in a fit or start=lna(net) in run_filter, {SHIFT}'
        )
    if (known := concrete((model, cells))) is None:
        return
    kinetics, stoichiometry = known[0].kinetics(), model.stoichiometry
    lasting = np.isin(model.species, cells.given(model.structure))
    rates = _early_rates(known[0], levels := known[1].mean(kinetics), data)
    drift = np.array(kinetics.drift(State(np.nanmin(data.ts), levels, UNCHANGED)))
    bursts = drift - rates[0] @ stoichiometry.T
    imbalance = np.abs(rates @ stoichiometry.T + bursts)
    turnover = np.abs(rates) @ np.abs(stoichiometry.T) + np.abs(bursts)
    if not np.all((imbalance <= _IMBALANCE * turnover)[:, lasting]):
        raise _restless()


def require_resting_rates(model: Network, resting: Network, data: Data) -> None:
    """Refuse a model whose rates before t = 0 are not those of the `resting` network."""
    levels = jnp.ones(len(model.species))
    if not np.allclose(
        _early_rates(model, levels, data), resting.kinetics().rates(State.initial(levels)), atol=0
    ):
        raise _restless()


def _early_rates(model: Network, levels: Array, data: Data) -> Float[np.ndarray, "times reactions"]:
    ts, kinetics = np.asarray(data.ts), model.kinetics()
    return np.asarray(
        jax.vmap(lambda t: kinetics.rates(State(t, levels, UNCHANGED)))(np.unique(ts[ts < 0]))
    )


def _restless() -> ModelError:
    return ModelError(
        "the time courses begin before t = 0, but the model is not at rest there: write a stimulus "
        f"as `k * (t > 0)` or with `max(t, 0)` in place of t, {SHIFT}"
    )

"""First-passage times."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from mesokin.network.event import Event
from mesokin.network.network import Network
from mesokin.network.text.syntax import unused_name
from mesokin.process.arguments import require_network
from mesokin.process.population import Start
from mesokin.results.ensemble import Ensemble
from mesokin.results.passage import Passage
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.simulate import run_ensemble


def first_passage(
    net: Network,
    condition: str,
    *,
    t_max: ArrayLike,
    key: PRNGKeyArray,
    n: int,
    method: Simulator | None = None,
    start: Start = None,
    vary: Mapping[str, Any] | None = None,
) -> Passage:
    """The first time at which `condition` holds in each of `n` runs. A run ends there.

    ```python
    first_passage(net, "P >= 80", t_max=100.0, key=key, n=10_000).probability
    ```

    The other arguments are those of `simulate`.
    """
    require_network(net)
    clock = unused_name("passage_time", {*net.declared_values(), *net.structure.formulas})
    arrival = Event(condition, {clock: "t"}, held_before_start=False)
    watched = net.extended(parameters={clock: -1.0}, events=[arrival])
    ts = jnp.asarray(t_max, float)[None]
    runs = run_ensemble(watched, ts, key, n, method, start, vary, clock, halts=True)
    assert isinstance(runs, Ensemble)
    return Passage(runs, condition)

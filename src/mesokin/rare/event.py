"""The probability of a rare event."""

import numbers
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mesokin.errors import ModelError, SolveError, TooLargeError
from mesokin.master import posing
from mesokin.master.condition import as_condition, satisfied
from mesokin.master.equation import MasterEquation
from mesokin.network.expression import Expr
from mesokin.network.network import Network
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process import features
from mesokin.process.arguments import Sampling, as_count, as_key, require_network
from mesokin.process.population import Population, Start
from mesokin.process.rounding import warn_if_totals_round
from mesokin.process.status import Status
from mesokin.rare.estimator.problem import starting_point
from mesokin.rare.estimator.sampler import Precision, Sampler
from mesokin.rare.exact import CHEAP, FULL, by_inspection, solve_exactly
from mesokin.rare.feasibility import Feasibility, feasibility, moves_towards
from mesokin.rare.result import RareEvent
from mesokin.rare.sampled import sample
from mesokin.rare.steered.choice import Steered
from mesokin.rare.target import clauses_of
from mesokin.rare.wssa import GuidedWSSA
from mesokin.simulation.ensemble.problem import pose
from mesokin.simulation.ensemble.weights import require_lineage
from mesokin.simulation.exact.ssa import Exact

Method: TypeAlias = MasterEquation | Steered | Sampler | Exact


def rare_event(
    net: Network,
    condition: str,
    *,
    t_max: ArrayLike,
    key: PRNGKeyArray | None = None,
    rtol: float = 0.05,
    budget: float = 1e9,
    n: int | None = None,
    method: Method | None = None,
    start: Start = None,
    check: bool = True,
    sampling: Sampling | None = None,
) -> RareEvent:
    """The probability that a condition on species holds at some time up to `t_max`.

    ```python
    rare_event(net, "P >= 80", t_max=100.0, key=key).probability
    ```

    An estimate that fails its diagnostics raises an `UnreliableError`. Gradients flow through the
    result's `probability` and `log_probability`.

    Args:
        net: The network.
        condition: The event, such as `"A + 2 * B >= 40"` or `"X <= 0 and Y > 5"`.
        t_max: The end of the time span.
        key: A JAX random key, which sampling needs.
        rtol: Sampling stops once the 95% interval is within this fraction of the estimate.
        budget: It also stops after about this many firings. With `rtol=0` it spends them all.
        n: A number of runs to stop at, in place of `rtol`.
        method: By default the master equation if it is cheap, and otherwise `Steered()`. Also
            `MasterEquation()`, `WSSA(...)`, `SWSSA(...)`, `GuidedWSSA()` or, for plain
            simulation, `Exact()`. Under `jit` and `vmap`, pass an earlier result's `choice`.
        start: Where to start, if not from the initial values.
        check: Whether splitting tests a biased estimate for routes that its paths missed. That
            takes about a second, outside the budget.
        sampling: Cells that divide are followed as a `"lineage"`, which is the only choice.
    """
    require_network(net)
    guided = isinstance(method, GuidedWSSA)
    features.require(net.structure, features.GUIDED_WSSA if guided else features.RARE_EVENTS)
    if not (method is None or isinstance(method, MasterEquation | Steered | Sampler | Exact)):
        raise ModelError(
            "method must be Steered(), MasterEquation(), WSSA(...), SWSSA(...), GuidedWSSA() or "
            f"Exact(), not {method!r}"
        )
    require_lineage(sampling, net.structure, "a rare event")
    event, ts = as_condition(net.structure, condition), _as_span(t_max)
    stop, start = as_stop(rtol, budget, n), Population.of(start)
    key = None if key is None else as_key(key)
    if start.start is None and not net.structure.varied:
        warn_if_totals_round(net)

    holds, (possible, nearest) = inspect(net, event, start)
    no_time = not is_traced(ts) and ts[0] == 0 and nearest is not None
    if holds or no_time or not possible:
        return by_inspection(holds, net.kinetics(), start, event)
    if isinstance(method, MasterEquation):
        stages = getattr(method.states, "stages", None)
        task = posing.pose(net, ts, start, event, (), stages=stages)
        return solve_exactly(task, FULL, method, nearest)
    if method is None and (solved := _solved_if_cheap(net, ts, start, event, nearest)) is not None:
        return solved
    if key is None:
        raise ModelError("this probability has to be sampled: pass key=jax.random.key(0)")
    return sample(pose(net, ts, key, 1, start, None), event, method or Steered(), stop, check)


def _solved_if_cheap(
    net: Network, ts: Array, start: Population, event: Expr, nearest: np.ndarray | None
) -> RareEvent | None:
    """By the master equation, unless it refuses the network or cannot meet its tolerance soon."""
    try:
        task = posing.pose(net, ts, start, event, ())
    except ModelError:
        return None
    try:
        return solve_exactly(task, CHEAP, MasterEquation(), nearest)
    except TooLargeError:
        return None
    except SolveError as error:
        if error.cause != Status.TOO_FEW_NODES.cause:
            raise
        return None


def inspect(net: Network, condition: Expr, start: Population) -> tuple[bool, Feasibility]:
    """Whether the condition surely holds at the start, and whether it ever can."""
    known, structure = concrete((net, start)), net.structure
    if known is None or start.varied(structure) or structure.varied:
        return False, Feasibility(True, None)
    kinetics, counts = jax.tree.map(np.asarray, starting_point(*known))
    with np.errstate(all="ignore"):
        holds = bool(satisfied(condition, kinetics, counts, np))
        if holds or structure.events or structure.ruled or structure.dilution:
            return holds, Feasibility(True, None)
        moves = moves_towards(structure, condition)
        return False, feasibility(kinetics, moves, clauses_of(structure, condition), counts)


def _as_span(t_max: ArrayLike) -> Float[Array, " 1"]:
    is_number = isinstance(t_max, numbers.Real | jax.Array | np.ndarray) and not np.ndim(t_max)
    if not (is_number and (is_traced(t_max) or 0 <= float(t_max) < np.inf)):  # pyright: ignore[reportArgumentType]
        raise ModelError(f"t_max must be one finite number that is not negative, not {t_max!r}")
    return jnp.asarray(t_max, float)[None] if is_traced(t_max) else np.array([t_max], float)  # pyright: ignore[reportReturnType]


def as_stop(rtol: float, budget: float, n: int | None) -> Precision:
    """The checked arguments that say when to stop sampling."""
    if not (isinstance(rtol, numbers.Real) and 0 <= rtol < 1):  # pyright: ignore[reportOperatorIssue]
        raise ModelError(f"rtol must be a fraction from 0 to below 1, such as 0.05, not {rtol!r}")
    runs = None if n is None else np.float64(as_count(n))
    return Precision(np.float64(rtol), np.float64(as_count(budget, "budget")), runs)

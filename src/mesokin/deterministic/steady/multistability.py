"""All the steady states of a network."""

import dataclasses
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.deterministic.steady.relaxation import Balance, in_balance
from mesokin.deterministic.steady.roots import differ, find_roots, is_linear
from mesokin.deterministic.steady.state import as_solution, require_stationary, steady_levels
from mesokin.errors import ModelError, listing
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network, kinetics_of
from mesokin.network.subsystem import non_accumulating, subsystem
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.status import Status, raise_if_concrete
from mesokin.results import plots, tables
from mesokin.results.solution import Solution

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

States = Float[np.ndarray, "states species"]


class SteadyState(Solution):
    """One of the steady states of a network.

    Attributes:
        stable: Whether the rate equations return to it after any small push.
    """

    stable: bool = eqx.field(static=True, default=True)

    def _title(self) -> str:
        return f"{'Stable' if self.stable else 'Unstable'} steady state"


class SteadyStates(tuple[SteadyState, ...]):
    """The steady states of a network, in rising order of its first species."""

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each state, with a column `stable`."""
        import pandas as pd

        rows = [{"stable": s.stable} | {k: float(s[k]) for k in s.values} for s in self]
        return tables.keeping_text(pd.DataFrame(rows))

    def __repr__(self) -> str:
        if not self or is_traced(tuple(self)):
            return f"<{len(self)} steady states>"
        table = self.to_dataframe().to_string(float_format="{:.6g}".format, max_cols=12)
        return f"Steady states\n{table}"

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw each state's values, with filled marks if it is stable and open ones if not."""
        ax = plots.axes(ax)
        for number, state in enumerate(self):
            shown = list(plots.chosen(names, state.values.names))
            fill = "full" if state.stable else "none"
            label = f"{number}: {'stable' if state.stable else 'unstable'}"
            marks: dict[str, Any] = {"marker": "o", "fillstyle": fill, "ls": ":", "label": label}
            ax.plot([float(state[k]) for k in shown], shown, **marks | style)
        ax.set(xlabel="steady state")
        ax.legend(frameon=False)
        return ax


def steady_states(net: Network) -> SteadyStates:
    """All the steady states that a search from spread starts finds within the conserved totals.

    ```python
    [(state["P"], state.stable) for state in steady_states(net)]
    ```

    Each can be read like the result of `steady_state`, used as `start=` and differentiated. Their
    number depends on the values, so `jit` and `vmap` are refused.
    """
    require_stationary(net)
    if (known := concrete(net)) is None:
        raise ModelError(
            "the number of steady states depends on the values, which jit and vmap hide: "
            "there use steady_state, from initial values near the state that you want"
        )
    levels, stable = steady_levels_of_all(known)
    ok, states = jnp.int32(Status.OK), []
    for row in np.lexsort(levels.T[::-1]):
        solution = as_solution(net, _with_derivative(net, levels[row]), ok)
        fields = {f.name: getattr(solution, f.name) for f in dataclasses.fields(solution)}
        states.append(SteadyState(**fields, stable=bool(stable[row])))
    return SteadyStates(states)


def steady_levels_of_all(net: Network) -> tuple[States, np.ndarray]:
    """The levels of every steady state found, and which are stable, for concrete values."""
    own, status = map(np.asarray, steady_levels(net))
    if status == Status.INVALID_VALUES:
        raise_if_concrete(jnp.asarray(status), None)
    settles = status in (Status.OK, Status.NOT_ISOLATED)
    if settles and is_linear(net.structure):
        return own[None], np.array([True])
    levels, found, stable = map(np.asarray, find_roots(kinetics_of(net), thorough=True))
    levels, stable = levels[found], stable[found]
    if (settles or status == Status.UNSTABLE) and np.asarray(differ(levels, own)).any(axis=1).all():
        return np.vstack([own, levels]), np.append(settles, stable)
    return levels, stable


def stable_levels(net: Network) -> States:
    """The levels of the stable states, for concrete values."""
    levels, stable = steady_levels_of_all(net)
    return levels[stable]


def other_stable_levels(kinetics: Kinetics, levels: Float[np.ndarray, " species"]) -> States:
    """The levels of the stable states besides this one, for concrete values."""
    if is_linear(kinetics.structure):
        return np.zeros((0, len(levels)))
    found, _, stable = map(np.asarray, find_roots(kinetics, thorough=True))
    return found[stable & np.asarray(differ(found, levels)).any(axis=1)]


def _with_derivative(net: Network, levels: Float[np.ndarray, " species"]) -> Array:
    moving = subsystem(net.structure, non_accumulating(net.structure))
    if not is_traced(net):
        return jnp.asarray(levels)
    kinetics = net.kinetics()
    return in_balance(moving, Balance(kinetics, kinetics.at_start), levels, jnp.ones(()))


def describe_states(kinetics: Kinetics, states: States) -> str:
    """Steady states for a message, by the species that best tell them apart."""
    values = np.asarray(states) / np.asarray(kinetics.relative_volumes)
    spread = np.ptp(values, axis=0) / np.sqrt(values.max(axis=0) + 1e-300)
    shown = sorted(i for i in np.argsort(-spread)[:3] if spread[i] >= 1e-3 * spread.max())
    species = kinetics.structure.species
    each = (", ".join(f"{species[i]} = {state[i]:.4g}" for i in shown) for state in values)
    return listing((f"({text})" for text in each), 6)

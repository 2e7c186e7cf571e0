"""The reduced network that common practice simulates, and whether any reduced network is right."""

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mesokin.deterministic.steady.relaxation import relax_to_steady_state
from mesokin.deterministic.steady.state import steady_levels
from mesokin.errors import ModelError, SolveError, listing
from mesokin.network.expression import call, substitute
from mesokin.network.kinetics import build_kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.scope import Scope
from mesokin.network.state import Regime, State
from mesokin.network.text.syntax import unused_name
from mesokin.noise.linear import Fast, fast_species
from mesokin.noise.reduction import Reduction, reduction
from mesokin.noise.slow_scale.quasi_steady import rate_expression, solve_fast
from mesokin.numerics.compiled import filter_jit
from mesokin.process import features
from mesokin.process.arguments import require_network
from mesokin.process.status import Status, blank_unless_ok


def heuristic_network(net: Network, *, fast: Fast = None) -> Network:
    """The slow species alone, with quasi-steady-state rate laws such as Michaelis-Menten's.

    Simulating it is the usual shortcut, and `hlna` is its linear noise. Its means are right and
    its noise in general is not. The fast species become formulas, and their initial values become
    parameters named like `E_0`.
    """
    require_network(net)
    features.require(net.structure, features.REDUCED_NETWORK)
    structure, values = net.structure, net.declared_values()
    split = reduction(structure, "hLNA", fast_species(net, fast), False)
    split.warn_if_heuristic_is_ambiguous()
    _require_reducible(split)

    taken = {*values, *structure.formulas}
    starts = {name: unused_name(f"{name}_0", taken) for name in split.fast_names}
    values |= {name: substitute(expr, starts) for name, expr in structure.derived.items()}
    values = {starts.get(name, name): value for name, value in values.items()}
    volume, initial = values.pop("volume"), {name: values.pop(name) for name in split.slow_names}
    formulas = solve_fast(split, starts)
    if formulas is None:
        # Without a closed form the fast species have no formulas, nor has anything that reads them.
        known = (k for k in structure.formulas if structure.reads([k]).isdisjoint(starts))
        formulas = {name: structure.formulas[name] for name in known}
    else:
        formulas |= structure.formulas

    closed = starts.keys() <= formulas.keys()
    by_jump: dict[tuple[float, ...], list[int]] = {}
    for j, jump in enumerate(split.heuristic_jumps.T):
        if jump.any():
            by_jump.setdefault(tuple(jump), []).append(j)
    reactions = [_merged(net, split, members, starts, closed) for members in by_jump.values()]
    return Network(
        reactions,
        values,
        initial,
        volume,
        species=split.slow_names,
        formulas=formulas,
        events=structure.events,
        units=structure.units,
    )


def _merged(
    net: Network, split: Reduction, members: list[int], starts: Mapping[str, str], closed: bool
) -> Reaction:
    """The one reduced reaction for all those that make the same jump."""
    structure, first = net.structure, net.reactions[members[0]]
    involved = {name for name, _ in (*first.reactants, *first.products)}
    involved |= structure.reads([structure.rates[members[0]]])
    if len(members) == 1 and involved.isdisjoint(starts):
        return first
    if closed:
        terms = [rate_expression(structure.reactions[j]) for j in members]
        law = terms[0] if len(terms) == 1 else call("+", *terms)
    else:
        law = _QuasiSteadyRate(split, tuple(members), tuple(starts.items()), net.modules)
    jump = dict(zip(split.slow_names, split.heuristic_jumps[:, members[0]], strict=True))
    reactants = {name: -change for name, change in jump.items() if change < 0}
    return Reaction(
        reactants, {name: change for name, change in jump.items() if change > 0}, law=law
    )


def _require_reducible(split: Reduction) -> None:
    structure = split.structure
    fractional = np.nonzero((split.heuristic_jumps % 1).any(axis=0))[0]
    if len(fractional):
        labels = listing((structure.reactions[j].label for j in fractional), 2)
        raise ModelError(
            f"with {listing(split.fast_names)} fast, {labels} would change a slow species by a "
            "fraction of a molecule, so there is no heuristic network: use hlna or sslna"
        )
    for event in structure.events:
        if any(target in split.fast_names for target, _ in event.assignments):
            raise ModelError(f"the event `{event}` assigns a fast species, which would be gone")


class _QuasiSteadyRate(eqx.Module):
    """The summed rate of some reactions of the full network, solving for its fast species."""

    split: Reduction = eqx.field(static=True)
    members: tuple[int, ...] = eqx.field(static=True)
    starts: tuple[tuple[str, str], ...] = eqx.field(static=True)
    modules: tuple

    def __call__(self, values: Mapping[str, Array]) -> Array:
        structure, starts = self.split.structure, dict(self.starts)
        # The full network as it would be if it started now, from the present values.
        known = {name: values[starts.get(name, name)] for name in structure.species}
        known |= {name: values[name] for name in (*structure.constants, "volume")}
        inputs = {name: values[name] for name in structure.inputs}
        t = values["t"] if "t" in structure.clocks else 0.0
        nothing = Named((), jnp.zeros(0))
        now = Scope([known, inputs, {"t": t}], structure.running, self.modules)
        kinetics = build_kinetics(structure, now, nothing, nothing, {})
        state = State(t, kinetics.initial_levels, Regime(inputs))
        levels, status = relax_to_steady_state(kinetics, self.split.fast, state)
        return blank_unless_ok(
            kinetics.rates(state.holding(levels))[np.array(self.members)].sum(), status
        )


def has_reduced_master_equation(net: Network, *, fast: Fast = None) -> bool:
    """Whether the ssLNA's effective stoichiometry is whole and the same at every state.

    Only then can it serve as the jumps of a reduced master equation with the right noise. A
    reduced equation of another form, with bursts of random size for one, may exist regardless.
    """
    require_network(net)
    split = reduction(net.structure, "ssLNA", fast_species(net, fast), True)
    jumps, statuses = _jumps_around_steady_state(split, net)
    if statuses[0] != Status.OK:
        raise SolveError(Status(int(statuses[0])).message)
    jumps = np.asarray(jumps)[np.asarray(statuses) == Status.OK]
    return bool(np.allclose(jumps, jumps[0].round(), rtol=0, atol=1e-6))


@filter_jit
def _jumps_around_steady_state(split: Reduction, net: Network) -> tuple[Array, Array]:
    kinetics, (steady, found) = net.kinetics(), steady_levels(net)
    # Each slow species is scaled by its own factor between 1/3 and 3, after the state itself.
    exponents = np.sin(np.outer(np.arange(6), 1.0 + np.arange(len(steady)) ** 1.5))

    def jumps_at(factors: Array) -> tuple[Array, Array]:
        start = jnp.where(split.fast.mask, steady, steady * factors)
        levels, status = relax_to_steady_state(kinetics, split.fast, State.initial(start))
        return split.linearise(kinetics, State.initial(levels)).jumps, jnp.where(
            found == Status.OK, status, found
        )

    return jax.vmap(jumps_at)(jnp.asarray(3.0**exponents))

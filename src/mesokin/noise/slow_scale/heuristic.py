"""The reduced network that common practice simulates, and whether any reduced network is right."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mesokin.deterministic.steady.relaxation import relax_to_steady_state
from mesokin.deterministic.steady.state import steady_levels
from mesokin.errors import ModelError, SolveError, listing
from mesokin.network.expression import Call, Expr, call, substitute
from mesokin.network.kinetics import build_kinetics
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.scope import Scope
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure, Unit
from mesokin.network.text.syntax import unused_name
from mesokin.noise.linear import Fast, fast_species
from mesokin.noise.reduction import Reduction, reduction
from mesokin.numerics.compiled import filter_jit
from mesokin.process import features
from mesokin.process.arguments import require_network
from mesokin.process.status import Status, blank_unless_ok

# The formulas grow factorially with the number of fast species that are coupled.
_MOST_COUPLED = 6


def rate_expression(reaction: Reaction) -> Expr:
    """The whole macroscopic rate of a reaction whose rate is an expression."""
    assert not callable(reaction.rate)
    if not (reaction.mass_action and reaction.reactants):
        return reaction.rate
    factors = (name if count == 1 else call("^", name, count) for name, count in reaction.reactants)
    return call("*", reaction.rate, *factors)


def solve_fast(split: Reduction, starts: Mapping[str, str]) -> dict[str, Expr] | None:
    """Each fast species as a formula in the slow ones, or None if there is no simple one.

    `starts` names the parameters that hold the fast species' initial values.
    """
    import sympy
    from sympy.polys.matrices import DomainMatrix
    from sympy.polys.matrices.exceptions import DMNonInvertibleMatrixError

    structure, fast = split.structure, split.fast
    if structure.functions:
        return None
    unknowns = [sympy.Symbol(name) for name in split.fast_names]
    opaque: dict[Any, Expr] = {}
    symbolic = functools.partial(_to_sympy, structure, set(split.fast_names), opaque)
    try:
        rows = structure.stoichiometry[fast.coordinates.pick.argmax(axis=1)]
        rates = {
            j: symbolic(rate_expression(structure.reactions[j]))
            for j in np.flatnonzero(rows.any(axis=0))
        }
        equations = [
            sum(sympy.nsimplify(row[j]) * rate for j, rate in rates.items()) for row in rows
        ]
        for law in fast.laws:
            sizes = (
                symbolic(structure.units.get(name, Unit()).relative_volume)
                for name in split.fast_names
            )
            terms = zip(law, sizes, unknowns, strict=True)
            equations.append(
                sum(int(w) * size * (x - sympy.Symbol(starts[x.name])) for w, size, x in terms)
            )
        matrix, target = sympy.linear_eq_to_matrix([sympy.expand(e) for e in equations], unknowns)
    except ValueError:  # not linear in the fast species
        return None

    formulas = {}
    for columns, lines in _blocks(matrix):
        if len(columns) > _MOST_COUPLED or len(columns) != len(lines):
            return None
        left, right = DomainMatrix.from_Matrix(matrix[lines, columns]).unify(
            DomainMatrix.from_Matrix(target[lines, :])
        )
        try:
            tops, bottom = left.solve_den(right)
        except DMNonInvertibleMatrixError:
            return None
        for i, top in zip(columns, tops.to_Matrix(), strict=True):
            solution = sympy.factor(top / left.domain.to_sympy(bottom))
            formulas[split.fast_names[i]] = _from_sympy(solution, opaque)
    return {name: formulas[name] for name in split.fast_names}


def _blocks(matrix: Any) -> list[tuple[list[int], list[int]]]:
    """The groups of unknowns that are coupled, each with its equations."""
    groups: list[tuple[set[int], list[int]]] = []
    for line in range(matrix.rows):
        columns, lines = {i for i in range(matrix.cols) if matrix[line, i] != 0}, [line]
        for group in [group for group in groups if group[0] & columns]:
            groups.remove(group)
            columns, lines = columns | group[0], group[1] + lines
        groups.append((columns, lines))
    return [(sorted(columns), lines) for columns, lines in groups]


def _to_sympy(structure: Structure, fast: set[str], opaque: dict[Any, Expr], expr: Expr) -> Any:
    """`expr` in SymPy, where each part that involves no fast species is one opaque symbol."""
    import sympy

    if isinstance(expr, float) and expr.is_integer():
        return sympy.Integer(int(expr))
    if fast.isdisjoint(structure.reads([expr])) and not isinstance(expr, str):
        symbol = sympy.Symbol(f"#{expr!r}")
        opaque[symbol] = expr
        return symbol
    if isinstance(expr, str):
        if expr in structure.running and not fast.isdisjoint(structure.reads([expr])):
            return _to_sympy(structure, fast, opaque, structure.running[expr])
        return sympy.Symbol(expr)
    operators = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
    if not (isinstance(expr, Call) and expr.op in operators):
        raise ValueError("not linear")
    return functools.reduce(
        operators[expr.op], (_to_sympy(structure, fast, opaque, x) for x in expr.args)
    )


def _from_sympy(expr: Any, opaque: Mapping[Any, Expr]) -> Expr:
    if expr.is_Symbol:
        return opaque.get(expr, expr.name)
    if expr.is_Number:
        return float(expr)
    top, bottom = expr.as_numer_denom()
    if bottom != 1:
        return call("/", _from_sympy(top, opaque), _from_sympy(bottom, opaque))
    op = "+" if expr.is_Add else "*" if expr.is_Mul else "^"
    return call(op, *(_from_sympy(arg, opaque) for arg in expr.args))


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
        now = Scope([known, inputs, {"t": t}], structure.running, self.modules)
        kinetics = build_kinetics(structure, now, {})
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
    features.require(net.structure, features.REDUCED_NETWORK)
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

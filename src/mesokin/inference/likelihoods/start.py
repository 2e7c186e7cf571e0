"""Where the cells of an experiment start, which may follow the parameters."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.inference.likelihoods.experiment import Values, with_values
from mesokin.inference.likelihoods.term import ForwardModel, LikelihoodTerm
from mesokin.network.expression import COMPARISONS, Call, Expr, call, evaluate, names_in, substitute
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.observation.baseline import SHIFT, require_resting_rates, require_resting_start
from mesokin.process.arguments import Sampling
from mesokin.process.cycles import follows_the_clock, recurring_events
from mesokin.process.events import JUST_BEFORE
from mesokin.process.population import Population, Start
from mesokin.process.starts import is_distribution
from mesokin.results.result import Result

# What gives a network the values of one cell.
Own = Callable[[Network], Network]


class StartRule(eqx.Module):
    """A `start` that stays as it was given. Subclasses find theirs from the parameters."""

    start: Start

    def at(self, model: Any, values: Values) -> tuple[Any, Start]:
        """The `model` with what held before t = 0, and its start."""
        return model, self.start

    def of_one_cell(self, values: Values, own: Own) -> Self:
        """With the `values` already taken, and then a cell's `own`."""
        return self

    def chosen(self, values: Values) -> Self:
        return self

    def review(self, values: Values) -> None:
        """Warn if the approximation behind it is poor at these concrete values."""

    def require_rest(self, model: Any, term: LikelihoodTerm) -> None:
        """Refuse data from before t = 0 that would be compared with the wrong state."""
        if term.follows_cells:
            require_resting_start(*self.at(model, {}), term.data)


class ComputedStart(StartRule):
    """The user's function from the model to its start."""

    function: Callable[[Any], Start] = eqx.field(static=True)

    def at(self, model: Any, values: Values) -> tuple[Any, Start]:
        return model, self.function(model)


class PreEquilibration(StartRule):
    """The stationary distribution of `net`, which is the network as it was until t = 0.

    Attributes:
        held: The names that keep their values here, even if they are free.
        stepped: The parameters that step from their values here at t = 0, if data precede it.
    """

    net: Network
    forward: ForwardModel
    held: tuple[str, ...] = eqx.field(static=True)
    stepped: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        net: Network,
        term: LikelihoodTerm,
        held: tuple[str, ...],
        before: Values,
        sampling: Sampling | None,
    ) -> Self:
        forward, inputs = term.at_equilibrium(net).sampled(sampling), dict(term.wiring.inputs)
        firsts = {k: _first_value(k, term.data[inputs[k]]) for k in inputs.keys() - before.keys()}
        earlier = net.set({**firsts, **before})
        if changed := [k for k in before if k in net.species and earlier[k] != net[k]]:
            raise ModelError(
                f"cells keep their molecules at t = 0, so {listing(changed)} cannot change there "
                "by before=: make it a parameter, or add it by an event such as `when t >= 0: ...`"
            )
        timed = (*net.species, *net.inputs, *inputs)
        stepped = tuple(name for name in before if term.wiring.baseline and name not in timed)
        for name in {*stepped}.intersection(net.structure.assigned):
            raise ModelError(
                f"an event sets {name}, so with data before t = 0 its step there must be one too: "
                f"give it its earlier value, and write `when t >= 0: {name} = ...` for before="
            )
        held = (*held, *before)
        return cls(None, as_at_start(earlier, held), forward, held, stepped)

    def _network(self, values: Values) -> Network:
        return with_values(self.net, values, self.held)

    def of_one_cell(self, values: Values, own: Own) -> Self:
        return dataclasses.replace(self, net=own(self._network(values)))

    def _stepping(self, model: Network, earlier: Network) -> Network:
        ts = jnp.array([-1.0, 0.0])
        steps = {k: Input(ts, jnp.stack([earlier[k], model[k]]), "step") for k in self.stepped}
        return model.set(steps) if steps else model

    def at(self, model: Network, values: Values) -> tuple[Network, Start]:
        earlier = self._network(values)
        return self._stepping(model, earlier), self.forward.solve(earlier, None, None)

    def chosen(self, values: Values) -> Self:
        forward = self.forward.chosen(self._network(values), None, None)
        return dataclasses.replace(self, forward=forward)

    def review(self, values: Values) -> None:
        self.forward.review(self._network(values), None, None)

    def require_rest(self, model: Network, term: LikelihoodTerm) -> None:
        if term.follows_cells:
            return require_resting_rates(self._stepping(model, self.net), self.net, term.data)
        ts = np.asarray(term.data.ts)
        for name in model.inputs.keys() & {*model.structure.clocks}:
            if np.any(jax.vmap(model.inputs[name])(ts[ts < 0]) != self.net[name]):
                raise ModelError(
                    f"cells rest until t = 0, so keep {name} constant until then, {SHIFT}"
                )


def read_start(start: Start, before: Values | None) -> tuple[StartRule, bool]:
    """The rule for `start=`, and whether a `PreEquilibration` is to take its place."""
    if isinstance(start, str) and start != "stationary":
        raise unknown_name(start, ["stationary"], "start")
    if before is not None and not isinstance(start, str | None):
        raise ModelError("with before= the cells start stationary: leave start= out")
    if before is not None or isinstance(start, str):
        return StartRule(None), True
    if callable(start) and not is_distribution(start):
        return ComputedStart(None, start), False
    checked = Population.of(start)
    # A result stays whole, since a fit hands it back as its start.
    return StartRule(start if isinstance(start, Result) else checked.start), False


def _first_value(name: str, column: Any) -> float:
    rows = np.atleast_2d(column)
    firsts = rows[np.arange(len(rows)), np.argmax(~np.isnan(rows), axis=1)]
    if np.ptp(firsts) > 0:
        raise ModelError(
            f"the input {name} starts at different values, so the individuals share no "
            f'stationary state: pass Experiment(data, before={{"{name}": value}})'
        )
    return float(firsts[0])


def as_at_start(net: Network, held: Collection[str]) -> Network:
    """The network with its inputs and its clock stopped just before t = 0.

    Its only events are those of the cell cycle.
    A reaction that the `held` values switch off is left with no effect. What it alone would change
    is then conserved, where otherwise the steady state would be one of many, with no derivative.
    """
    structure = net.structure
    values: dict[str, Any] = net.declared_values()
    values |= {name: float(course(JUST_BEFORE)) for name, course in net.inputs.items()}
    formulas = {name: _stopped(expr) for name, expr in structure.stated_formulas.items()}
    changed = {name for reaction in structure.reactions for name in reaction.changed}
    fixed = {*held, *net.inputs} - changed - {*structure.varied}
    events = recurring_events(structure)
    unknown = {*structure.index, *structure.varied, *(k for x in events for k, _ in x.assignments)}
    known = {k: _stopped(v) for k, v in structure.derived.items() if k not in unknown}
    known |= formulas | {
        name: value if isinstance(value, str | Call) else float(value)
        for name, value in values.items()
        if name in fixed
    }
    reactions = tuple(_at_rest(reaction, known) for reaction in net.reactions)
    if not (follows_the_clock(structure) or any(not r.changed for r in reactions)):
        return net
    volume = values.pop("volume")
    return Network(
        reactions,
        {name: value for name, value in values.items() if name not in structure.index},
        {name: values[name] for name in structure.species},
        volume,
        species=structure.species,
        formulas=formulas,
        events=events,
        units=structure.units,
        uncounted=structure.uncounted,
    )


def _stopped(expr: Expr, t: float = 0.0) -> Expr:
    """At t = 0, but with the switches at that time still to come."""
    if not isinstance(expr, Call):
        return t if expr == "t" else expr
    t = JUST_BEFORE if expr.op in COMPARISONS else t
    return Call(expr.op, tuple(_stopped(arg, t) for arg in expr.args))


def _at_rest(reaction: Reaction, known: Mapping[str, Expr]) -> Reaction:
    if callable(reaction.rate):
        return reaction
    reaction = reaction.with_rate(rate := _stopped(reaction.rate))
    factors = (rate, *(name for name, _ in reaction.reactants if reaction.mass_action))
    if reaction.role or not any(_vanishes(x, known) for x in factors):
        return reaction
    # Its species stay reactants, or they would count as accumulating and be left out.
    return Reaction(reaction.species, reaction.species, law=0.0)


def _vanishes(expr: Expr, known: Mapping[str, Expr]) -> bool:
    """Whether it is zero whatever the values of the names that are not `known`."""
    if isinstance(expr, str):
        return expr in known and _vanishes(known[expr], known)
    if not isinstance(expr, Call):
        return expr == 0
    if not names_in(settled := substitute(expr, known)):
        return bool(evaluate(settled, {}, np) == 0)
    if expr.op == "piecewise":
        choices = zip(expr.args[::2], (*expr.args[1::2], 1.0), strict=True)
        return all(_vanishes(call("*", *choice), known) for choice in choices)
    zeros = [_vanishes(arg, known) for arg in expr.args]
    rules = {"*": any(zeros), "/": zeros[0], "^": zeros[0], "+": all(zeros), "-": all(zeros)}
    return rules.get(expr.op, False)

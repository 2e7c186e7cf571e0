"""The reaction network that every method takes."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from mesokin.errors import ModelError, NamedValueError, unknown_name
from mesokin.network.declare import NO_SPECIES, Value, as_value, declare
from mesokin.network.division import BIRTH, CYCLE
from mesokin.network.draws import is_draw
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr
from mesokin.network.functions import Function
from mesokin.network.input import Input
from mesokin.network.kinetics import Kinetics, build_kinetics
from mesokin.network.named import Named
from mesokin.network.reaction import Reaction
from mesokin.network.scope import Scope
from mesokin.network.state import UNCHANGED, State
from mesokin.network.structure import Structure, Unit
from mesokin.network.subsystem import conservation_laws
from mesokin.network.text.reader import read_text, refuse_misspelt_volume, refuse_words_for_nothing
from mesokin.network.text.syntax import format_expression, format_number, is_hidden
from mesokin.network.text.typeset import typeset
from mesokin.network.validity import check_values
from mesokin.numerics.compiled import jit
from mesokin.numerics.sparse import take
from mesokin.numerics.tracing import is_traced


class Network(eqx.Module):
    """A reaction network: a pytree whose leaves are its numbers.

    Most users write one with `Network.parse` or read one with `mesokin.load`.

    Args:
        reactions: The reactions.
        parameters: A number, an expression or an `Input` for each parameter. One that is a draw,
            such as `"lognormal(mean, cv)"`, differs between cells.
        initial: Initial values, as numbers, expressions or draws. Other species start at 0.
        volume: The number of molecules per unit.
        species: Species to declare first, or that are in no reaction.
        formulas: Running formulas, usable in rates and readable from results.
        events: Events, in order of precedence, and at most one `Division`.
        units: The names whose unit is not the network's one concentration.
        readouts: Formulas that nothing reads, which a result computes only when asked by name.
        uncounted: For importers: why the number of molecules per unit is not known. The noise
            methods then refuse the network until its volume is set.

    Attributes:
        parameters: The parameters that have a value of their own. `net[name]` reads any value.
        initial: Likewise the initial values.
        inputs: The parameters that follow a time course.
        modules: The arrays of each distinct rate function.
    """

    parameters: Named
    initial: Named
    inputs: dict[str, Input]
    modules: tuple[PyTree, ...]
    _volume: Float[Array, ""] | None
    # A gradient has the form of a network, but its expressions mean nothing. No result depends on
    # this leaf, so it is 1 in a network and 0 in a gradient or in a network's logarithm. It is None
    # if there is no expression.
    _evaluable: Float[Array, ""] | None
    structure: Structure = eqx.field(static=True)

    def __init__(
        self,
        reactions: Iterable[Reaction],
        parameters: Mapping[str, Value] | None = None,
        initial: Mapping[str, Value] | None = None,
        volume: Value = 1.0,
        *,
        species: Iterable[str] = (),
        formulas: Mapping[str, Expr] | None = None,
        events: Iterable[Event] = (),
        units: Mapping[str, Unit] | None = None,
        readouts: Mapping[str, Expr] | None = None,
        uncounted: str | None = None,
    ) -> None:
        structure, values, self.modules = declare(
            reactions,
            parameters or {},
            initial or {},
            volume,
            species,
            formulas or {},
            events,
            units or {},
            readouts or {},
            uncounted,
        )
        absent = tuple(
            (name, f"is {what}, with no entry or derivative of its own: its value is net[{name!r}]")
            for names, what in ((structure.derived, "derived"), (structure.inputs, "an input"))
            for name in names
            if not is_hidden(name)
        )
        free = [name for name in structure.species if name in values]
        self.structure = structure
        self.parameters = Named(
            structure.parameters, _vector([values[k] for k in structure.parameters]), absent
        )
        self.initial = Named(free, _vector([values[name] for name in free]), absent)
        self.inputs = {name: values[name] for name in structure.inputs}
        self._volume = jnp.asarray(values["volume"], float) if "volume" in values else None
        computed = structure.derived or structure.formulas or structure.readouts or structure.inputs
        self._evaluable = jnp.asarray(1.0, float) if computed else None
        check_values(structure, self.parameters, self.initial, self._volume, self.inputs)

    @classmethod
    def parse(
        cls,
        text: str,
        parameters: Mapping[str, Value] | None = None,
        initial: Mapping[str, Value] | None = None,
        volume: Value | None = None,
    ) -> "Network":
        """Read the text form. Values given here replace those in the text.

        ```python
        Network.parse("S + E <-> C, k1, km1; C -> E + P, 0.9", {"k1": 0.01, "km1": 0.1}, {"E": 1})
        ```
        """
        found = read_text(text)
        if not (found.species or found.formulas or found.events or found.readouts):
            raise ModelError(NO_SPECIES)
        in_text = dict(found.values)
        if volume is None:
            refuse_misspelt_volume(found)
        volume_in_text = in_text.pop("volume", 1.0)
        parameters, initial = dict(parameters or {}), dict(initial or {})
        refuse_words_for_nothing(found, initial)
        for name in parameters:
            if name not in found.lines and name not in found.species and name != "volume":
                raise unknown_name(name, found.lines.keys() - found.species, "parameter")
        try:
            return cls(
                found.reactions,
                {k: v for k, v in in_text.items() if k not in found.species} | parameters,
                {k: v for k, v in in_text.items() if k in found.species} | initial,
                volume_in_text if volume is None else volume,
                species=found.species,
                formulas=found.formulas,
                events=found.events,
                units=found.units,
                readouts=found.readouts,
                uncounted=found.uncounted if volume is None else None,
            )
        except NamedValueError as error:
            if error.name not in found.lines:
                raise
            raise ModelError(f"line {found.lines[error.name]}: {error}") from None

    def set(self, values: Mapping[str, Value] | None = None, /, **more: Value) -> "Network":
        """A new network with other parameters, initial values or volume.

        New numbers never recompile anything. A number given for a derived value replaces its
        expression or draw; an expression, a draw or an `Input` may also be given.
        """
        changes = {
            name: as_value(name, value) for name, value in {**(values or {}), **more}.items()
        }
        has_volume = self._volume is not None and not self.structure.uncounted
        free = {*self.parameters, *self.initial, *(("volume",) if has_volume else ())}
        if any(k not in free or isinstance(v, str | Call | Input) for k, v in changes.items()):
            return self._redeclare(changes)
        new = copy.copy(self)
        assign = object.__setattr__
        assign(new, "parameters", _updated(self.parameters, changes))
        assign(new, "initial", _updated(self.initial, changes))
        if "volume" in changes:
            assign(new, "_volume", jnp.asarray(changes["volume"], float))
        check_values(new.structure, new.parameters, new.initial, new._volume, new.inputs)
        return new

    def _redeclare(self, changes: Mapping[str, Any]) -> "Network":
        values = self.declared_values()
        for name in changes:
            if name in self.structure.formulas or name in self.structure.readouts:
                raise ModelError(f"{name} is a running formula, which cannot be set")
            if name not in values:
                raise unknown_name(name, values)
        return self.extended(parameters=changes)

    def extended(
        self, *, parameters: Mapping[str, Value] | None = None, events: Iterable[Event] = ()
    ) -> "Network":
        """A new network with further parameters, and further events after its own."""
        values = {**self.declared_values(), **(parameters or {})}
        uncounted = None if "volume" in (parameters or ()) else self.structure.uncounted
        return self.rebuilt(values, events=(*self.structure.events, *events), uncounted=uncounted)

    def rebuilt(self, values: Mapping[str, Value], **parts: Any) -> "Network":
        """A new network with these `declared_values`, and with other arguments replaced."""
        structure = self.structure
        parts = {
            "reactions": self.reactions,
            "species": structure.species,
            "formulas": structure.stated_formulas,
            "events": structure.events,
            "units": structure.units,
            "readouts": structure.readouts,
            "uncounted": structure.uncounted,
        } | parts
        species = set(parts["species"])
        return Network(
            parameters={k: v for k, v in values.items() if k not in species and k != "volume"},
            initial={k: v for k, v in values.items() if k in species},
            volume=values["volume"],
            **parts,
        )

    def declared_values(self) -> dict[str, Value]:
        """Each parameter, initial value and the volume as declared: number, expression or input."""
        values: dict[str, Value] = {}
        for named in (self.parameters, self.initial):
            array = named.array if is_traced(named) else np.asarray(named.array)
            values |= zip(named, array, strict=True)
        if self._volume is not None:
            values["volume"] = self._volume
        derived = {k: v for k, v in self.structure.derived.items() if k not in (BIRTH, CYCLE)}
        return {**values, **self.inputs, **derived}

    @property
    def species(self) -> tuple[str, ...]:
        """The species, in the order of every array."""
        return self.structure.species

    @property
    def reactions(self) -> tuple[Reaction, ...]:
        """The irreversible reactions, in the order of every array."""
        functions = [
            eqx.combine(arrays, function.static)
            for arrays, function in zip(self.modules, self.structure.functions, strict=True)
        ]
        return tuple(
            r.with_rate(functions[r.rate.index]) if isinstance(r.rate, Function) else r
            for r in self.structure.reactions
        )

    @property
    def volume(self) -> Float[Array, ""]:
        """The number of molecules per unit."""
        return self["volume"] if self._volume is None else self._volume

    @property
    def stoichiometry(self) -> Float[np.ndarray, "species reactions"]:
        """The net change in molecules of each species when each reaction fires, bursts aside."""
        return self.structure.stoichiometry

    @property
    def conservation_laws(self) -> list[dict[str, int]]:
        """A basis of the weighted sums of molecule counts that no reaction changes."""
        return [
            {name: int(weight) for name, weight in zip(self.species, law, strict=True) if weight}
            for law in conservation_laws(self.structure.directions)
        ]

    def __getitem__(self, name: str) -> Array:
        """The value at t = 0 of any parameter, species or formula, derived ones included.

        Of a name that differs between cells it is the mean.
        """
        value = jnp.asarray(self.scope()[name], float)
        own_volume = name == "volume" and self._volume is not None
        if self._evaluable is None or name in self.parameters or name in self.initial or own_volume:
            return value
        if is_traced(self._evaluable):
            return jnp.where(self._evaluable == 0, jnp.nan, value)
        if not np.asarray(self._evaluable).all():
            raise ModelError(
                f"{name} is computed from other values, and this is a gradient or a network whose "
                "leaves were mapped, as by jax.tree.map(jnp.log, net), where its expression has no "
                f"meaning: read the values that it depends on, or {name} of the network itself"
            )
        return value

    def __contains__(self, name: str) -> bool:
        return name in set(self.scope())

    def scope(self) -> Scope:
        """Every name at t = 0."""
        fixed = {"t": 0.0} | ({} if self._volume is None else {"volume": self._volume})
        inputs = {name: course(0.0) for name, course in self.inputs.items()}
        structure = self.structure
        definitions = {**structure.derived, **structure.formulas, **structure.readouts}
        return Scope((self.parameters, self.initial, fixed, inputs), definitions, self.modules)

    def kinetics(self, own: Mapping[str, ArrayLike] | None = None) -> Kinetics:
        """The form that the methods compute with, for a cell with any values of its `own`."""
        return build_kinetics(self.structure, self.scope().with_known(own or {}), self.inputs)

    def rates(
        self, x: ArrayLike | Mapping[str, ArrayLike], t: ArrayLike = 0.0
    ) -> Float[Array, " reactions"]:
        """The macroscopic rate of each reaction at the values `x`, in model units."""
        kinetics = self.kinetics()
        return kinetics.rates(State(t, kinetics.levels(self._amounts(x), t), UNCHANGED))

    def propensities(
        self, n: ArrayLike | Mapping[str, ArrayLike], t: ArrayLike = 0.0
    ) -> Float[Array, " reactions"]:
        """The firings per time of each reaction at the molecule counts `n`."""
        return self.kinetics().propensities(State(t, self._amounts(n), UNCHANGED))

    def _amounts(self, state: ArrayLike | Mapping[str, ArrayLike]) -> Float[Array, " species"]:
        if isinstance(state, Mapping):
            for name in state.keys() - {*self.species, *self.structure.formulas}:
                raise unknown_name(name, self.species, "species")
            return jnp.array([state.get(name, 0.0) for name in self.species], float)
        array = jnp.asarray(state, float)
        if array.shape != (len(self.species),):
            raise ModelError(f"expected one value per species {self.species}, not {array.shape}")
        return array

    def _repr_latex_(self) -> str | None:
        array = self.parameters.array
        if is_traced(self) or not eqx.is_array(array) or array.ndim != 1:
            return None
        return typeset(self.structure, self.declared_values())

    def __repr__(self) -> str:
        structure = self.structure
        lines = [f"{r.name}: {r}" if r.name else repr(r) for r in structure.reactions]
        lines += map(repr, structure.events)
        lines += [f"{k} := {format_expression(v)}" for k, v in structure.stated_formulas.items()]
        if all(np.ndim(leaf) == 1 for leaf in (self.parameters.array, self.initial.array)):
            values = self.declared_values().items()
            lines += [f"{k} {'~' if is_draw(v) else '='} {_format_value(v)}" for k, v in values]
        if len(lines) > 80:
            lines = [*lines[:40], f"# ... {len(lines) - 80} more lines", *lines[-40:]]
        title = f"# {len(self.species)} species, {len(structure.reactions)} reactions"
        return "\n".join([title, *lines])


# Outside `jit`, building it a value at a time would take milliseconds.
kinetics_of = jit(Network.kinetics)


def _vector(values: list[Any]) -> Float[Array, " values"]:
    return jnp.asarray(values, float) if is_traced(values) else _placed(values)


def _placed(values: Any) -> Float[Array, "..."]:
    """`jnp.asarray` for concrete values, which would compile a program for each shape."""
    return jax.device_put(np.array(values, float))


def _updated(named: Named, changes: Mapping[str, Any]) -> Named:
    places = np.array([named.position(name) for name in changes if name in named], dtype=int)
    values = [value for name, value in changes.items() if name in named]
    if not values:
        return named
    if is_traced(named, values):
        sources = np.arange(len(named))
        sources[places] = len(named) + np.arange(len(places))
        new = named.like(take(jnp.concatenate([named.array, _vector(values)]), sources))
        first, earlier = named.replaced or (named, frozenset())
        new.replaced = (
            first,
            earlier | {k for k in changes if k in named and is_traced(changes[k])},
        )
        return new
    array = np.array(named.array)
    array[places] = values
    return named.like(_placed(array))


def _format_value(value: Any) -> str:
    if isinstance(value, str | Call):
        return format_expression(value)
    if isinstance(value, Input):
        return f"<{value.kind} input>"
    return "<traced>" if is_traced(value) else format_number(float(value))

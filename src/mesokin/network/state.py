"""All that changes in a cell. Every rate, formula and condition is read from a `State`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.network.input import Input, Piece
from mesokin.network.named import Named


class Queue(NamedTuple):
    """The firings that have been triggered and wait, for a delay or for their turn.

    Only an event that can wait in several copies, or that remembers values, has a row.

    Attributes:
        times: When each is due. A free place holds infinity.
        values: What its assignments came to at the trigger.
        failed: Whether a firing has found no free place, or had a delay that is no time span.
    """

    times: Float[Array, "queued places"]
    values: Float[Array, "queued places assignments"]
    failed: Bool[Array, ""]


class Triggers(NamedTuple):
    """What events remember.

    Attributes:
        held: Whether each condition was true when last looked at.
        pending: The events that are due and have yet to fire.
        queue: The firings that wait, if any event can have such.
        fired: The number of firings so far, if priorities can be equal.
    """

    held: Bool[Array, " events"]
    pending: Bool[Array, " events"]
    queue: Queue | None
    fired: Int[Array, ""] | None


class Regime(NamedTuple):
    """The part of a state that stands still from one jump of the equations to the next.

    Attributes:
        parameters: The values of those that events assign, or that are held for another reason.
        triggers: What events remember, where they are to fire from this state.
        pieces: The inputs that are held to one straight stretch, also past its ends.
    """

    parameters: Mapping[str, Any]
    triggers: Triggers | None = None
    pieces: dict[str, Piece] | None = None

    @property
    def assigned(self) -> Named:
        """The parameters as one array, as they are wherever events fire."""
        assert isinstance(self.parameters, Named)
        return self.parameters

    @property
    def memory(self) -> Triggers:
        """The triggers, which it has wherever events fire."""
        assert self.triggers is not None
        return self.triggers


# That of a network before its first event, and so of one that has none.
UNCHANGED = Regime({})


class State(NamedTuple):
    """One cell at one instant.

    Attributes:
        amounts: The species: an array in the measure of the method, which is levels for `Kinetics`
            and molecules for simulation, or a mapping from names to values in model units.
    """

    t: Float[ArrayLike, ""]
    amounts: Any
    regime: Regime

    @classmethod
    def initial(cls, amounts: Any) -> "State":
        """At t = 0 before any event. A network with a stationary state reads nothing else."""
        return cls(0.0, amounts, UNCHANGED)

    def holding(self, amounts: Any) -> "State":
        """With other amounts."""
        return self._replace(amounts=amounts)

    def changed(self, **fields: Any) -> "State":
        """With other fields in its regime."""
        return self._replace(regime=self.regime._replace(**fields))

    def clock(self, inputs: Mapping[str, Input]) -> Mapping[str, Any]:
        """The time, and the value of each input then."""
        return _Clock(self.t, {"t": lambda t: t, **inputs, **(self.regime.pieces or {})})


class _Clock(Mapping[str, Any]):
    """It evaluates only what is read, since a whole input cannot be bounded over an interval."""

    def __init__(self, t: ArrayLike, courses: Mapping[str, Callable[[Any], Any]]) -> None:
        self._t, self._courses = t, courses

    def __getitem__(self, name: str) -> Any:
        return self._courses[name](self._t)

    def __contains__(self, name: object) -> bool:
        return name in self._courses

    def __iter__(self) -> Iterator[str]:
        return iter(self._courses)

    def __len__(self) -> int:
        return len(self._courses)

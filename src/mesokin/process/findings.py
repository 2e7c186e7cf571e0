"""What a network can contain that not every method follows, and where it does."""

import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

from mesokin.errors import listing
from mesokin.network.division import AGE, Division
from mesokin.network.draws import draws_in, is_draw
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, is_condition, names_in, walk
from mesokin.network.influence import feeds_back
from mesokin.network.reaction import Reaction
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import format_expression
from mesokin.process.events import can_tie, exposed
from mesokin.process.stages import is_gamma
from mesokin.process.switches import random_names, rate_switches


class Feature(enum.Enum):
    """Something in a network that not every method can follow."""

    CHANGING_RATES = "rates that follow the time or an input"
    TIMED_EVENTS = "events triggered by time"
    STATE_EVENTS = "events triggered by the state"
    EXACT_COUNTS = "triggers that test a reacting species with == or !="
    RANDOM_PARAMETERS = "events that give a parameter a random value"
    STATE_SWITCHES = "rate laws that jump with the state"
    DELAYED_EVENTS = "delayed events"
    OPEN_ORDER = "computed priorities, or equal ones where the order matters"
    FRACTIONS = "stoichiometry that is not whole"
    NET_RATES = "net rates that cannot be split into two directions"
    RATE_RULES = "rate rules"
    COMPUTED_COUNTS = "computed stoichiometry"
    RESIZING = "compartments that change size"
    UNCOUNTED = "values that are no known number of molecules"
    BURSTS = "bursts"
    CHANGING_BURSTS = "bursts whose mean changes along a run"
    GAMMA_DELAYS = "steps with a gamma delay"
    OPEN_DELAYS = "steps with a fixed delay that feed nothing back"
    FEEDBACK_DELAYS = "steps with a fixed delay that feed back"
    DRAWN_DELAYS = "steps with a lognormal, normal or uniform delay"
    CHANGING_DELAYS = "delays that change along a run"
    FIXED_CYCLES = "division after a fixed time"
    GAMMA_CYCLES = "division after a gamma time"
    DRAWN_CYCLES = "division after a lognormal, normal or uniform time"
    STATE_DIVISION = "division that the state decides"
    AGEING = "rates and events that follow the age"
    VARIATION = "values that differ between cells"
    DRAWS = "draws in an event's assignments"


class Finding(NamedTuple):
    """A feature, the place where a network has it, and any way to do without it."""

    feature: Feature
    place: str
    remedy: str = ""


@functools.lru_cache(maxsize=128)
def features_of(structure: Structure, varied: tuple[str, ...] = ()) -> tuple[Finding, ...]:
    """All that the network has, with what fewest methods take first."""
    random = random_names(structure, varied, at_age=True)
    return (
        *_in_reactions(structure),
        *_in_steps(structure),
        *_in_cells(structure),
        *_in_events(structure, random),
        *_in_laws(structure, random),
        *_in_units(structure),
    )


def _in_reactions(structure: Structure) -> Iterator[Finding]:
    if ruled := structure.ruled:
        yield Finding(
            Feature.RATE_RULES, f"a rate rule changes {listing(ruled, 3)}", "write reactions"
        )
    for name in structure.resized:
        # Amounts are counted as well in a compartment that grows as in one that does not.
        for size in filter(structure.changes, structure.units[name][:2]):
            place = f"the compartment {listing(names_in(size))} of {name} changes size"
            yield Finding(Feature.RESIZING, place)
    for reaction in (r for r in structure.reactions if r.role == "stoichiometry"):
        where = f"{reaction.products[0][0]} in {reaction.name or f'`{reaction}`'}"
        place = f"the stoichiometry of {where} is computed"
        yield Finding(Feature.COMPUTED_COUNTS, place, "make it a number, or a burst")
    if net_rates := [reaction.label for reaction in structure.reactions if _is_net(reaction)]:
        place = f"the law of {listing(net_rates, 3)} is a net rate, so its noise is undefined"
        yield Finding(Feature.NET_RATES, place, "write it as two reactions")
    for reaction in structure.reactions:
        if any(count % 1 for half in reaction.halves for count in half.change.values()):
            place = f"{reaction.label} changes a species by a fraction of a molecule"
            yield Finding(Feature.FRACTIONS, place, "scale its stoichiometry")
        for name, size in (burst for half in reaction.halves for burst in half.bursts):
            feature = Feature.CHANGING_BURSTS if structure.changes(size) else Feature.BURSTS
            yield Finding(feature, f"{reaction.label} makes {name} in bursts")


def _is_net(reaction: Reaction) -> bool:
    return reaction.net_rate and reaction.role is None


def _in_steps(structure: Structure) -> Iterator[Finding]:
    for j, step in structure.steps.items():
        place, as_gamma = f"the step `{step}` is delayed", "draw its delay from a gamma"
        if structure.changes(step.after):
            yield Finding(Feature.CHANGING_DELAYS, place)
        elif is_gamma(step.after):
            yield Finding(Feature.GAMMA_DELAYS, place)
        elif is_draw(step.after):
            yield Finding(Feature.DRAWN_DELAYS, place, as_gamma)
        else:
            feature = Feature.FEEDBACK_DELAYS if feeds_back(structure, j) else Feature.OPEN_DELAYS
            yield Finding(feature, place, as_gamma)


def _in_cells(structure: Structure) -> Iterator[Finding]:
    if structure.varied:
        place = f"{listing(structure.varied, 3)} is drawn for each cell"
        yield Finding(Feature.VARIATION, place, "give it one value with net.set")
    if (division := structure.division) is None:
        return
    place, after = f"the cell divides (`{division}`)", division.after
    if after is None or structure.changes(after):
        yield Finding(Feature.STATE_DIVISION, place)
    elif not is_draw(after):
        yield Finding(Feature.FIXED_CYCLES, place)
    elif is_gamma(after):
        yield Finding(Feature.GAMMA_CYCLES, place)
    else:
        yield Finding(Feature.DRAWN_CYCLES, place, "draw its cycle from a gamma")
    if "t" in structure.reads_at_age(value for _, value in division.stated):
        yield Finding(Feature.TIMED_EVENTS, f"`{division}` reads the time")


def _in_events(structure: Structure, random: frozenset[str]) -> Iterator[Finding]:
    reacting = {name for reaction in structure.reactions for name in reaction.changed}
    for event in structure.events:
        the_event = f"the event `{event}`"
        if event.delay is not None:
            yield Finding(Feature.DELAYED_EVENTS, f"{the_event} has a delay")
        if not isinstance(event.priority, float | None):
            place = f"{the_event} has a computed priority"
            yield Finding(Feature.OPEN_ORDER, place, "make it a number")
        if not isinstance(event, Division):
            yield _by_trigger(structure, event, random)
        if not reacting.isdisjoint(_tested_for_equality(structure, event.condition)):
            place = f"{the_event} tests a species for equality, which continuous values pass by"
            yield Finding(Feature.EXACT_COUNTS, place, "write >= or <=")
        for target, value in event.stated if isinstance(event, Division) else event.assignments:
            if drawn := bool(draws_in(value)):
                yield Finding(Feature.DRAWS, f"{the_event} draws {target}")
            is_random = drawn or not random.isdisjoint(structure.reads_at_age([value]))
            if is_random and target not in structure.index:
                place = f"{the_event} gives {target} a random value"
                yield Finding(Feature.RANDOM_PARAMETERS, place)
    if can_tie(structure) and exposed(structure):
        event = structure.events[exposed(structure)[0]]
        place = f"the event `{event}` depends on the order of events with equal priorities"
        yield Finding(Feature.OPEN_ORDER, place, "give them different priorities")


def _by_trigger(structure: Structure, event: Event, random: frozenset[str]) -> Finding:
    read = structure.reads_at_age([event.condition])
    if not random.isdisjoint(read):
        return Finding(Feature.STATE_EVENTS, f"the event `{event}` fires at a random time")
    timeless = structure.reads_at_age(event.expressions).isdisjoint({"t", *structure.inputs})
    if structure.division and AGE in read and timeless:
        return Finding(Feature.AGEING, f"the event `{event}` changes the cell at a set age")
    return Finding(Feature.TIMED_EVENTS, f"the event `{event}` changes the cell at a set time")


def _tested_for_equality(structure: Structure, condition: Expr) -> set[str]:
    """The names that `==` and `!=` read, other than through a comparison or a rounding."""
    tests = (x for x in walk(condition) if isinstance(x, Call) and x.op in ("==", "!="))
    names, pending = set(), [side for test in tests for side in test.args]
    while pending:
        if isinstance(expr := pending.pop(), str) and expr not in names:
            names.add(expr)
            pending.append(structure.running.get(expr, 0.0))
        elif isinstance(expr, Call) and not (is_condition(expr) or expr.op in ("floor", "ceil")):
            pending += expr.args
    return names


def _in_laws(structure: Structure, random: frozenset[str]) -> Iterator[Finding]:
    read = structure.reads_at_age(
        [*(structure.rates[j] for j in structure.varying), *structure.sizes]
    )
    if structure.division and AGE in read:
        yield Finding(Feature.AGEING, "a rate depends on the age")
    for clock in (name for name in structure.clocks if name in read):
        what = "the time t" if clock == "t" else f"the input {clock}"
        yield Finding(Feature.CHANGING_RATES, f"a rate depends on {what}")
    for switch in rate_switches(structure):
        if not random.isdisjoint(structure.reads_at_age([switch])):
            yield Finding(Feature.STATE_SWITCHES, f"a rate jumps at `{format_expression(switch)}`")


def _in_units(structure: Structure) -> Iterator[Finding]:
    if structure.uncounted:
        place = f"{structure.uncounted}, so noise has no scale"
        yield Finding(Feature.UNCOUNTED, place, "set volume=, the molecules per unit")
    if not structure.species:
        yield Finding(Feature.UNCOUNTED, "the network has no species, so it has no noise")

"""Which methods take which features of a network.

This one table gives every refusal of a network, and the table in the manual.
"""

from typing import NamedTuple

from mesokin.errors import ModelError
from mesokin.network.structure import Structure
from mesokin.process.findings import Feature, features_of


class Family(NamedTuple):
    """Methods that take the same networks: their title, how users call them, and what they take.

    Attributes:
        fallback: What to do with any other network, if that is not to use another family.
    """

    title: str
    calls: tuple[str, ...]
    takes: frozenset[Feature]
    fallback: str = ""


_TIMED = frozenset({Feature.CHANGING_RATES, Feature.TIMED_EVENTS})
_SWITCHES, _FRACTIONS = frozenset({Feature.STATE_SWITCHES}), frozenset({Feature.FRACTIONS})
_EXACT = (
    _TIMED | _SWITCHES | {Feature.STATE_EVENTS, Feature.EXACT_COUNTS, Feature.RANDOM_PARAMETERS}
)
_NO_MOLECULES = _FRACTIONS | {
    Feature.NET_RATES,
    Feature.RATE_RULES,
    Feature.COMPUTED_COUNTS,
    Feature.RESIZING,
    Feature.UNCOUNTED,
}
_BY_MEANS = frozenset({Feature.BURSTS, Feature.CHANGING_BURSTS, Feature.VARIATION})
# What every simulation takes, since it only touches the start of a run or its events.
_SAMPLED = _EXACT | {
    *(Feature.FIXED_CYCLES, Feature.GAMMA_CYCLES, Feature.DRAWN_CYCLES, Feature.STATE_DIVISION),
    *(Feature.AGEING, Feature.VARIATION, Feature.DRAWS, Feature.DELAYED_EVENTS),
}
_SINGLE_FIRINGS = _SAMPLED | {
    *(Feature.BURSTS, Feature.CHANGING_BURSTS, Feature.RATE_RULES, Feature.RESIZING),
    *(Feature.GAMMA_DELAYS, Feature.OPEN_DELAYS, Feature.FEEDBACK_DELAYS),
    *(Feature.DRAWN_DELAYS, Feature.CHANGING_DELAYS),
}
_CONSTANT_DELAYS = frozenset(
    {Feature.GAMMA_DELAYS, Feature.OPEN_DELAYS, Feature.FEEDBACK_DELAYS, Feature.DRAWN_DELAYS}
)

RATE_EQUATIONS = Family(
    "the rate equations",
    ("ode",),
    (_EXACT - {Feature.EXACT_COUNTS})
    | _NO_MOLECULES
    | _BY_MEANS
    | _CONSTANT_DELAYS
    | {Feature.FIXED_CYCLES, Feature.GAMMA_CYCLES, Feature.DRAWN_CYCLES, Feature.STATE_DIVISION}
    | {Feature.DELAYED_EVENTS, Feature.OPEN_ORDER, Feature.DRAWS, Feature.AGEING},
)
_BY_MOMENTS = _BY_MEANS | {
    Feature.GAMMA_DELAYS,
    Feature.FIXED_CYCLES,
    Feature.AGEING,
    Feature.DRAWS,
}
LINEAR_NOISE = Family(
    "linear noise along time",
    ("lna(net, ts)",),
    _TIMED | _FRACTIONS | _BY_MOMENTS | {Feature.GAMMA_CYCLES},
)
SIMULATION = Family("simulation", ("simulate",), _SINGLE_FIRINGS)
TAU_LEAPING = Family(
    "tau-leaping", ("TauLeap()",), _SAMPLED | {Feature.BURSTS, Feature.CHANGING_BURSTS}
)
LANGEVIN = Family("the Langevin equation", ("Langevin()",), _SAMPLED - {Feature.EXACT_COUNTS})
_ON_STATES = _BY_MOMENTS | {Feature.OPEN_DELAYS, Feature.GAMMA_CYCLES}
MASTER_EQUATION = Family(
    "the master equation",
    ("master_equation(net, ts)",),
    _EXACT | _ON_STATES | {Feature.STATE_DIVISION},
)
RARE_EVENTS = Family("rare-event estimation", ("rare_event",), _SINGLE_FIRINGS)
# Its forecast knows only the fixed, immediate change by each reaction.
GUIDED_WSSA = Family("the guided weighted SSA", ("GuidedWSSA()",), _SAMPLED)
JUMP_FILTER = Family("the jump filter", ("JumpFilter()",), _SINGLE_FIRINGS)
GAUSSIAN_FILTERS = Family(
    "the Gaussian filters",
    ("EKF()", "UKF()", "RBPF()"),
    _TIMED | _SWITCHES | _FRACTIONS | _BY_MOMENTS,
)
ADDED_NOISE_FILTERS = Family(
    "filters with process_noise=",
    ("run_filter(process_noise=...)",),
    _TIMED | _SWITCHES | _NO_MOLECULES | (_BY_MOMENTS - {Feature.GAMMA_DELAYS}),
)
STEADY_STATE = Family(
    "a steady state", ("steady_state",), _SWITCHES | _NO_MOLECULES | _BY_MEANS | _CONSTANT_DELAYS
)
STATIONARY_LINEAR_NOISE = Family(
    "stationary linear noise",
    ("lna(net)",),
    _SWITCHES
    | _FRACTIONS
    | _BY_MOMENTS
    | _CONSTANT_DELAYS
    | {Feature.GAMMA_CYCLES, Feature.DRAWN_CYCLES},
)
_WITHIN_CYCLES = frozenset(
    {
        *(Feature.STATE_EVENTS, Feature.EXACT_COUNTS, Feature.RANDOM_PARAMETERS),
        *(Feature.DELAYED_EVENTS, Feature.RATE_RULES, Feature.DRAWS),
    }
)
STATIONARY_COUNTS = Family(
    "a stationary distribution",
    ("stationary",),
    _SINGLE_FIRINGS - _TIMED - _WITHIN_CYCLES - {Feature.RESIZING},
)
# Growth and replication come with division, so it is no way out for a network without.
STATIONARY_DIVIDING = STATIONARY_COUNTS._replace(takes=STATIONARY_COUNTS.takes | _WITHIN_CYCLES)
STATIONARY_MASTER_EQUATION = Family(
    "the stationary master equation",
    ("master_equation(net)",),
    _SWITCHES | _ON_STATES | {Feature.DRAWN_CYCLES},
)
SOLVED_PASSAGE = Family(
    "an exact passage time",
    ("mean_passage_time(method=MasterEquation())",),
    _SWITCHES | {Feature.BURSTS, Feature.CHANGING_BURSTS, Feature.GAMMA_DELAYS},
    "leave out method=, and pass a key to sample it",
)
# Its cells must come to leave their state at one constant rate.
SPLIT_PASSAGE = Family(
    "a weighted ensemble",
    ("WeightedEnsemble()",),
    _SINGLE_FIRINGS - _TIMED - {Feature.VARIATION},
    "use method=Exact(), or rare_event for the chance of passing by a given time",
)
# It gives a network and no answer, so it is offered to no one as a way out.
REDUCED_NETWORK = Family("the heuristic reduction", ("heuristic_network",), _EXACT | _FRACTIONS)
# Nor are these, which only oscillators have.
_ON_AN_ORBIT = _FRACTIONS | {Feature.BURSTS, Feature.CHANGING_BURSTS, Feature.GAMMA_DELAYS}
LIMIT_CYCLE = Family("a limit cycle", ("limit_cycle",), _ON_AN_ORBIT | _NO_MOLECULES)
PERIOD_NOISE = Family("the noise of a period", ("period_cv",), _ON_AN_ORBIT)
FAMILIES = (
    RATE_EQUATIONS,
    LINEAR_NOISE,
    SIMULATION,
    MASTER_EQUATION,
    RARE_EVENTS,
    JUMP_FILTER,
    TAU_LEAPING,
    GUIDED_WSSA,
    LANGEVIN,
    GAUSSIAN_FILTERS,
    ADDED_NOISE_FILTERS,
    STEADY_STATE,
    STATIONARY_LINEAR_NOISE,
    STATIONARY_COUNTS,
    STATIONARY_MASTER_EQUATION,
)


def require(structure: Structure, family: Family, varied: tuple[str, ...] = ()) -> None:
    """Refuse a network that has a feature which the `family` does not take.

    Args:
        varied: The names that differ between cells from the start.
    """
    findings = features_of(structure, varied)
    for feature, place, remedy in findings:
        if feature in family.takes:
            continue
        takers = [other for other in FAMILIES if feature in other.takes]
        suited = [other for other in takers if all(f.feature in other.takes for f in findings)]
        if family is LIMIT_CYCLE and all(f.feature in SIMULATION.takes for f in findings):
            suited = [Family("", ("simulate(...).oscillation(name)",), SIMULATION.takes)]
        elif Feature.CHANGING_RATES not in family.takes and feature in _TIMED:
            remedy = "pass ts for a time course"
        elif (
            family is STEADY_STATE
            and structure.division
            and feature in STATIONARY_LINEAR_NOISE.takes
        ):
            remedy = 'for the mean over the cycle call lna(net, sampling="lineage") or "population"'
        calls = ", ".join(call for other in suited or takers for call in other.calls)
        ways = family.fallback or ", or ".join(filter(None, (remedy, calls and f"use {calls}")))
        raise ModelError(f"{place}, and {family.title} cannot take {feature.value}: {ways}")


def refusal(structure: Structure, family: Family) -> str:
    """What `require` would say, which is nothing if the `family` takes the network."""
    try:
        require(structure, family)
    except ModelError as error:
        return str(error)
    return ""


def markdown_table() -> str:
    """The table for the manual. Methods that take the same features share a column."""
    columns: dict[frozenset[Feature], list[str]] = {}
    for family in FAMILIES:
        columns.setdefault(family.takes, []).extend(f"`{call}`" for call in family.calls)
    rows = [["", *map(", ".join, columns.values())], ["---"] * (1 + len(columns))]
    rows += [[x.value, *("yes" if x in takes else "no" for takes in columns)] for x in Feature]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)

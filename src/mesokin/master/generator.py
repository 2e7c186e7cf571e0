"""The rates of the master equation on a set of states."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.master.events.thinning import Thinning
from mesokin.master.masses import at_least, is_count, masses
from mesokin.master.space.bursts import Recursion
from mesokin.master.space.graph import MANY_MOVES, Graph, padded_size
from mesokin.master.space.transitions import Transitions
from mesokin.network.draws import source_of
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.numerics.distributions import Source
from mesokin.numerics.lattice import quotient
from mesokin.numerics.tracing import in_any_member
from mesokin.process.switches import reads_clock

# A negative propensity this small against the state's others is rounding error.
_ROUNDING = 1e-12
_ENTRIES = lax.GatherDimensionNumbers((), (0,), (0,))
# The axes of a batch of states at one time.
EACH_STATE: Any = State(None, 0, 0)  # pyright: ignore[reportArgumentType]


class Rates(NamedTuple):
    """The propensity of each transition at each state, and the states at which one is invalid."""

    values: Float[Array, "transitions states"]
    invalid: Bool[Array, " states"]


class Relay(eqx.Module):
    """Takes probability from the states in which events are due to where their cascades end.

    Attributes:
        places: Those states, padded with places beyond the last.
        targets: Where one step can lead from each, with its `chances`.
        sink: The state for what is still unsettled after `depth` steps.
        member: Which of all states are among the `places`.
    """

    places: Int[Array, "*epochs unsettled"]
    targets: Int[Array, "*epochs outcomes unsettled"]
    chances: Float[Array, "*epochs outcomes unsettled"]
    sink: Int[Array, "*epochs"]
    member: Bool[Array, " states"]
    depth: int = eqx.field(static=True)

    def at(self, epoch: ArrayLike, first: ArrayLike = 0, width: int | None = None) -> "Relay":
        """That of one epoch, on so many states from the `first`."""
        member = lax.dynamic_slice_in_dim(self.member, first, width or len(self.member))
        places, targets, sink = (x[epoch] - first for x in (self.places, self.targets, self.sink))
        targets = jnp.clip(targets, 0, len(member) - 1)
        return Relay(places, targets, self.chances[epoch], sink, member, self.depth)

    def __call__(self, p: Float[Array, " states"]) -> Float[Array, " states"]:
        def waiting(p: Array) -> Array:
            return p.at[self.places].get(mode="fill", fill_value=0.0)

        def step(_: Array, p: Array) -> Array:
            moved = self.chances * waiting(p)[..., None, :]
            return jnp.where(self.member, 0.0, p).at[self.targets].add(moved)

        p = lax.fori_loop(0, self.depth, step, p, unroll=self.depth <= 2)
        return jnp.where(self.member, 0.0, p).at[self.sink].add(waiting(p).sum(axis=-1))


class Timeline(eqx.Module):
    """What events do to the probabilities. See `EventPlan` for the fields that it shares.

    Attributes:
        starts: When each epoch starts, and when the last one ends.
        epochs: The epoch of each state.
        broken: The states that stand for an impossible count.
    """

    starts: Float[Array, " epochs+1"]
    epochs: Int[Array, " states"]
    onward: Int[Array, " states"]
    firsts: Int[Array, " epochs"]
    broken: Bool[Array, " states"]
    opening: Relay
    sudden: Relay | None
    width: int = eqx.field(static=True)
    thinnings: tuple[Thinning, ...] = ()
    births: Relay | None = None


class Generator(NamedTuple):
    """The rates among the states from `first` on that can hold moving probability."""

    first: Int[Array, ""] | None
    rates: Float[Array, "transitions states"]
    sources: Int[Array, "transitions states"]
    targets: Int[Array, "transitions states"]
    relay: Relay | None
    recursions: tuple[Recursion, ...] = ()


class Chain(eqx.Module):
    """A network on a set of states.

    Attributes:
        counts: The molecules of all species, those outside the state at their starting values.
        initial: The probability of each state before the events of t = 0.
        passed: The states at which the stopping condition holds.
        assigned: The values in each state of what events assign, other than molecule counts.
    """

    kinetics: Kinetics
    graph: Graph
    counts: Float[Array, "states species"]
    initial: Float[Array, " states"]
    passed: Bool[Array, " states"]
    assigned: Named
    transitions: Transitions = eqx.field(static=True)
    timeline: Timeline | None = None

    @property
    def reacting(self) -> Kinetics:
        """The network of the transitions alone."""
        return self.transitions.part_of(self.kinetics)

    @property
    def timed(self) -> Bool[np.ndarray, " transitions"]:
        """The moves whose rates read the time or an input."""
        structure, transitions = self.kinetics.structure, self.transitions
        timed = np.array(
            [reads_clock(structure, structure.rates[j]) for j in transitions.reactions], bool
        )
        for burst in transitions.bursts:
            timed[burst.reaction] |= reads_clock(structure, burst.size)
        return self.by_move(timed, np)

    def by_move(self, values: Any, xp: Any = jnp) -> Any:
        """One value for each transition as one for each move, with 0 for the links."""
        if not self.transitions.bursts:
            return values
        change, _, origins = self.transitions.moves
        return xp.pad(values[origins], (0, len(change) - len(origins)))

    @property
    def lost(self) -> Bool[Array, " states"]:
        """The states beyond the truncation."""
        return ~self.graph.inner & ~self.passed

    @property
    def changes(self) -> Float[Array, " epochs"]:
        """The times at which an epoch ends."""
        return jnp.zeros(0) if self.timeline is None else self.timeline.starts[1:]

    def variants(self, places: Int[Any, " variants"]) -> Named:
        """The species, and the parameters that events assign, in some of the states."""
        species = self.kinetics.structure.species
        own = [name for name in self.assigned if name not in species]
        values = self.counts / self.kinetics.molecules_per_unit, self.assigned.select(own).array
        return Named([*species, *own], jnp.hstack([x[places] for x in values]))

    def differing_in(self, names: set[str]) -> Int[np.ndarray, " variants"]:
        """An inner state for each combination of values that the `names` have, padded."""
        every = self.variants(np.arange(len(self.counts)))
        if not (columns := [i for i, name in enumerate(every) if name in names]):
            return np.zeros(1, int)
        (inner,) = np.nonzero(self.graph.inner)
        first = np.unique(np.asarray(every)[inner][:, columns], axis=0, return_index=True)[1]
        return np.resize(inner[first], padded_size(len(first)))

    def during(self, epoch: ArrayLike) -> Bool[Array, " states"]:
        """The inner states of an epoch."""
        inner = self.graph.inner
        return inner if self.timeline is None else inner & (self.timeline.epochs == epoch)

    def generator(self, rates: Float[Array, "transitions states"], epoch: ArrayLike) -> Generator:
        """These rates, on the states of one epoch."""
        sources, targets = self.graph.sources, self.graph.targets
        if (timeline := self.timeline) is None:
            return Generator(
                None, rates, sources, targets, None, self._recursions(self.graph.inner)
            )
        width = timeline.width
        first = jnp.minimum(timeline.firsts[epoch], len(self.passed) - width)
        rates, sources, targets = (
            lax.dynamic_slice_in_dim(x, first, width, axis=1)
            for x in (rates * self.during(epoch), sources, targets)
        )
        # A link out of the window goes to the epoch's first state, which nothing leaves.
        idle = timeline.firsts[epoch] - first
        sources, targets = (
            jnp.where((x >= first) & (x < first + width), x - first, idle).astype(x.dtype)
            for x in (sources, targets)
        )
        relay = timeline.sudden and timeline.sudden.at(epoch, first, width)
        window = functools.partial(
            lax.dynamic_slice_in_dim, start_index=first, slice_size=width, axis=1
        )
        recursions = (
            jax.tree.map(window, self._recursions(self.during(epoch)))
            if self.transitions.bursts
            else ()
        )
        return Generator(first, rates, sources, targets, relay, recursions)

    def continuing(self) -> list[Float[Array, " states"]]:
        """For each burst that is a recursion, the chance that it goes on from each state."""
        pairs = zip(self._bursts(0.0), self.transitions.ranges, strict=True)
        means = (jnp.where(self.graph.inner & x.valid, x.mean, 0.0) for x, n in pairs if not n)
        return [mean / (1 + mean) for mean in means]

    def _recursions(self, among: Bool[Array, " states"]) -> tuple[Recursion, ...]:
        transitions, found = self.transitions, []
        for move, links in transitions.recursions if transitions.bursts else ():
            first = links[0] - len(transitions.moves.origins)
            going = jnp.stack(self.continuing()[first : first + len(links)]) * among
            arriving = arrivals(self.graph.sources[np.array(links)], going)
            found.append(Recursion(arriving, 1 - going, move, links, transitions.doublings))
        return tuple(found)

    def _bursts(self, t: ArrayLike) -> list[Source]:
        """The distribution of each burst, in all states at once."""
        kinetics = self.kinetics
        values = Named(
            kinetics.structure.species, quotient(self.counts, kinetics.molecules_per_unit)
        )
        scope = kinetics.scope(State(t, values, Regime(self.assigned)))
        return [source_of(burst.size, scope) for burst in self.transitions.bursts]

    def reordered(self, states: Int[Any, " rows"], rows: Int[Any, " states"]) -> "Chain":
        """With these `states` in its rows, and without its events."""
        counts, sources, targets, inner, real = map(jnp.asarray, self.graph)
        sources, targets = (jnp.asarray(rows)[x[:, states]] for x in (sources, targets))
        graph = Graph(counts[states], sources, targets, inner[states], real[states])
        return self._on(graph, states)

    def resized(self, size: int) -> "Chain":
        """On the host, with less padding."""
        if size == len(self.passed):
            return self
        return self._on(self.graph.resized(size), slice(size))

    def _on(self, graph: Graph, states: Any) -> "Chain":
        fields = (self.counts, self.initial, self.passed, self.assigned)
        counts, initial, passed, assigned = jax.tree.map(lambda x: x[states], fields)
        return Chain(self.kinetics, graph, counts, initial, passed, assigned, self.transitions)

    def across(self, p: Float[Array, " states"], old: Array, new: Array) -> Float[Array, " states"]:
        """`p` once the clock has gone from the `old` epoch to the `new`, which may be the same."""
        if (timeline := self.timeline) is None:
            return p
        before, moving = p, self.during(old) & (new > old)
        p = jnp.where(moving, 0.0, p).at[timeline.onward].add(jnp.where(moving, p, 0.0))
        if not timeline.thinnings:
            return timeline.opening.at(new)(p)
        opens = (before * moving > 0).any() | (before * timeline.opening.member > 0).any()
        p = timeline.opening.at(new)(p)
        for thinning in timeline.thinnings:
            due = opens & thinning.epochs[new]
            p = jnp.where(due, lax.cond(in_any_member(due), thinning.applied, lambda p: p, p), p)
        return p

    def rates(self, t: ArrayLike, among: Any = slice(None)) -> Rates:
        """Those of the moves at time `t`. Without bursts they can be those `among` them alone."""
        transitions = self.transitions
        if not transitions.bursts:
            return self._propensities(t, among, among)
        (values, invalid), sources, rows = self._with_bursts(t), self._bursts(t), []
        for j, rate in enumerate(values):
            by_size = rate[None]
            for i in transitions.bursts_of(j):
                usable = is_count(sources[i])
                invalid |= (rate > 0) & ~usable
                if size := transitions.ranges[i]:
                    # Where the transition cannot fire, its burst may well be undefined.
                    source = jax.tree.map(
                        lambda x, usable=usable: jnp.where(usable, x, 0.0), sources[i]
                    )
                    chances = masses(source, np.arange(size)[:, None])
                    by_size = (by_size[:, None] * chances).reshape(-1, len(rate))
            rows.append(by_size)
        return Rates(jnp.pad(jnp.concatenate(rows), ((0, transitions.copies - 1), (0, 0))), invalid)

    def dropped(self, t: ArrayLike) -> Float[Array, " states"]:
        """A bound on the rate of the bursts that are larger than their range."""
        values, total = self._with_bursts(t).values, jnp.zeros(len(self.counts))
        transitions = self.transitions
        for burst, source, size in zip(
            transitions.bursts, self._bursts(t), transitions.ranges, strict=True
        ):
            total += (
                values[burst.reaction] * jnp.nan_to_num(at_least(source, size)) if size else 0.0
            )
        return lax.stop_gradient(total)

    def _with_bursts(self, t: ArrayLike) -> Rates:
        firsts = np.unique(self.transitions.moves.origins, return_index=True)[1]
        return self._propensities(t, slice(None), firsts)

    def _propensities(self, t: ArrayLike, among: Any, moves: Any) -> Rates:
        """Of some transitions, given a move of each. An invalid one is 0."""
        graph = self.graph
        states = State(t, self.counts, Regime(self.assigned))
        kinetics = self.transitions.some_of(self.kinetics, among)
        if not kinetics.structure.reactions:
            return Rates(jnp.zeros((0, len(self.counts))), jnp.zeros(len(self.counts), bool))
        every = jax.vmap(kinetics.propensities, [EACH_STATE], 1)(states)
        possible = (graph.targets[moves] < len(graph.real) - 1) & graph.inner & ~self.passed
        values = jnp.where(possible, every, 0.0)
        usable = (values >= 0) & (values < jnp.inf)
        kept = jnp.where(usable, values, 0.0)
        rounding = (values < 0) & (values >= -_ROUNDING * (kept.sum(axis=0) + 1))
        return Rates(kept, jnp.any(~usable & ~rounding, axis=0))


class ChainSolution(NamedTuple):
    """A solution on a fixed set of states. A stationary one has a single time.

    Attributes:
        lost: The error that each state of the rim stands for, at the last time.
        leaked: Its sum, at each time.
        tail: A bound on the mass that the series, steps or bursts had no room for, or that a
            stationary solve cannot see.
        stepping: The estimated error of the time steps, summed over the states.
        passing: The same for the probability of having passed.
        invalid: Whether probability reached a state with an invalid propensity.
        unresolved: Whether a rate may switch or pulse between the breakpoints, unseen.
        steps: The implicit steps that it took.
    """

    probabilities: Float[Array, "times states"]
    lost: Float[Array, " states"]
    leaked: Float[Array, " times"]
    tail: Float[Array, " times"]
    stepping: Float[Array, " times"]
    passing: Float[Array, " times"]
    invalid: Bool[Array, ""]
    unresolved: Bool[Array, ""]
    steps: Int[Array, ""] | None = None


def arrivals(
    sources: Int[Array, "transitions states"], values: Float[Array, "transitions states"]
) -> Float[Array, "transitions states"]:
    """Values that stand at the state that a transition leaves, put at the state that it reaches."""
    return jnp.take_along_axis(values, sources, axis=1, mode="promise_in_bounds")


def inflow(
    sources: Int[Array, "transitions states"],
    arriving: Float[Array, "transitions states"],
    p: Float[Array, " states"],
    among: list[int] | None = None,
) -> Float[Array, " states"]:
    """What flows into each state, given the `arrivals` of the rates, by some moves or by all."""
    if among is not None and len(among) <= MANY_MOVES:
        return sum((arriving[i] * _at(p, sources[i]) for i in among), jnp.zeros_like(p))
    if among is not None:
        arriving *= np.isin(np.arange(len(arriving)), among)[:, None]
    if len(sources) > MANY_MOVES:
        return jnp.sum(arriving * _at(p, sources.ravel()).reshape(sources.shape), axis=0)
    terms = (rate * _at(p, source) for rate, source in zip(arriving, sources, strict=True))
    return sum(terms, jnp.zeros_like(p))


def carried(
    flow: Float[Array, " states"], sources: Int[Array, " states"], targets: Int[Array, " states"]
) -> Float[Array, " states"]:
    """The `arrivals` of one transition's flow, which is zero where the transition is impossible.

    Going back along the transition undoes it, so its transpose is a gather too, where JAX would
    make a much slower scatter.
    """
    return lax.custom_linear_solve(
        lambda x: _at(x, targets),
        flow,
        solve=lambda _, x: _at(x, sources),
        transpose_solve=lambda _, x: _at(x, targets),
    )


def _at(values: Float[Array, " states"], places: Int[Array, " states"]) -> Float[Array, " states"]:
    return lax.gather(values, places[:, None], _ENTRIES, (1,), mode="promise_in_bounds")

"""What a block is given: the shape of its compiled code, and a chunk of runs to do."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt64

from mesokin.network.state import Triggers
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.queue import Queue
from mesokin.simulation.engine.simulator import Simulator


@dataclasses.dataclass(frozen=True)
class BlockPlan:
    """All that shapes the compiled code of a block.

    Attributes:
        lanes: The runs in progress at once.
        depth: The most runs that one lane does in turn.
        recorded: The species to record.
        fixed_steps: The steps between services. None lets the block tune them, which suits a
            CPU; a GPU needs a fixed number, or it would ask the host after every step.
        scored: Whether runs carry their score.
        rows: The room for records, one for each run and output time. By default, just enough.
        one_kernel: Whether steps and services compile to one function, so that few lanes are fast.
    """

    layout: ReactionLayout
    method: Simulator
    lanes: int
    depth: int
    recorded: tuple[int, ...]
    fixed_steps: int | None = None
    scored: bool = False
    rows: int | None = None
    one_kernel: bool = False

    @property
    def capacity(self) -> int:
        return self.lanes * self.depth

    @property
    def recorded_places(self) -> slice | np.ndarray:
        """`recorded` as an index, which costs nothing if it takes every species."""
        everything = len(self.recorded) == len(self.layout.structure.species)
        return slice(None) if everything else np.array(self.recorded, int)

    @property
    def serial(self) -> bool:
        """Whether one lane goes through a table, and is served only when it has stopped."""
        alone = self.lanes == 1 and self.one_kernel
        return alone and self.layout.sparse and self.method.fires_singly

    def in_turn_if_faster(self) -> "BlockPlan":
        """The same runs, one after another if that is faster than side by side."""
        alone = dataclasses.replace(self, lanes=1, depth=self.capacity, one_kernel=True)
        suited = self.layout.all_in_table and self.fixed_steps is None and not self.scored
        return alone if alone.serial and suited else self


class Resumption(NamedTuple):
    """The time at which runs go on, and their triggers and queues, with a last axis of runs."""

    t: Float[Array, ""]
    triggers: Triggers | None
    queues: tuple[Queue, ...] | None = None


class Chunk(NamedTuple):
    """The runs that a block is to do. What differs between runs has a last axis of runs.

    Attributes:
        root, first: The source of the runs' streams, and the number of the first run.
        times: How many of `ts` are output times. The others repeat the last.
        resumed: None if they start at t = 0, and will not be resumed either.
        own_ts: Output times in place of `ts`, with the same last, whose rows the runs take in turn.
    """

    model: JumpModel
    counts: Float[Array, "species *runs"]
    root: UInt64[Array, ""]
    first: Int[Any, ""]
    size: Int[Any, ""]
    ts: Float[Array, " times"]
    times: Int[Any, ""]
    status: Int[Array, ""]
    resumed: Resumption | None = None
    own_ts: Float[Array, "rows times"] | None = None

    def output_time(self, run: Int[Array, " lanes"], slot: Any) -> Float[Array, " lanes"]:
        own = self.own_ts
        ts, place = (self.ts, slot) if own is None else (own, (run % len(own), slot))
        return ts.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)

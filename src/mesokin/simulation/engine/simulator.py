"""What a simulation method gives the block that runs it."""

import abc
import dataclasses
from typing import Any, ClassVar

from jaxtyping import Array, Float, Int

from mesokin.network.structure import Structure
from mesokin.process import features
from mesokin.process.status import Status
from mesokin.simulation.engine.lanes import Lanes
from mesokin.simulation.engine.layout import ReactionLayout, layout_of
from mesokin.simulation.engine.model import JumpModel


@dataclasses.dataclass(frozen=True)
class Simulator(abc.ABC):
    """A way to advance lanes. Outputs, events, inputs and ensembles are the block's work.

    Attributes:
        title: What results call the method.
        family: The networks that it takes.
        fires_singly: Whether every firing is a step. Such a method carries the score, which
            gives its statistics gradients, and cannot finish astronomically many firings.
        relative_step: By what share of itself a number moves for a coupled difference. The less
            a pair of runs differs by chance, the smaller it can be.
    """

    title: ClassVar[str]
    family: ClassVar[features.Family] = features.SIMULATION
    fires_singly: ClassVar[bool] = False
    relative_step: ClassVar[float] = 0.02

    def layout(self, structure: Structure, halts: bool) -> ReactionLayout:
        return layout_of(structure, None, halts)

    @abc.abstractmethod
    def run(
        self, model: JumpModel, lanes: Lanes, horizon: Float[Array, ""], steps: int | Int[Array, ""]
    ) -> Lanes:
        """Take `steps` steps.

        A step must leave a lane untouched unless `t < stop`, so that no run depends on how steps
        are grouped, and `counts` must be right for the time `stop` once `t` has reached it.
        """

    def run_alone(
        self, model: JumpModel, lane: Lanes, horizon: Float[Array, ""], steps: Int[Array, ""]
    ) -> Lanes:
        """About as many steps of a lone lane with a table, or fewer if it reaches its stop."""
        return self.run(model, lane, horizon, steps)

    @abc.abstractmethod
    def fresh_memory(self, model: JumpModel, lanes: Lanes) -> Any:
        """`Lanes.memory` at the start of a run. That of `lanes` is their last run's, or None."""

    def renewed_memory(self, model: JumpModel, lanes: Lanes, horizon: Float[Array, ""]) -> Any:
        """`Lanes.memory` at the start of a new segment."""
        return lanes.memory

    def diagnostics(self, lanes: Lanes) -> Any:
        """Running totals of how far each lane has gone where the method does not hold, if any."""
        return None

    def review(self, structure: Structure, diagnostics: Any) -> Int[Array, ""] | Status:
        """The status, given all runs' `diagnostics` at each output. If concrete, it raises."""
        return Status.OK

    @abc.abstractmethod
    def service_cost(self, layout: ReactionLayout) -> float:
        """The time that serving the lanes takes, in steps."""

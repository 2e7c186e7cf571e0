"""What a simulation method gives the block that runs it."""

import abc
import dataclasses
from typing import Any, ClassVar

from jaxtyping import Array, Float, Int

from mesokin.network.structure import Structure
from mesokin.process.status import Status
from mesokin.simulation.lanes import Lanes
from mesokin.simulation.layout import Layout
from mesokin.simulation.model import Model


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """A way to advance lanes. Outputs, events, inputs and ensembles are the block's work.

    Attributes:
        title: What results call the method.
        fires_singly: Whether every firing is a step. Such a method carries the score, which
            gives its statistics gradients, and cannot finish astronomically many firings.
    """

    title: ClassVar[str]
    fires_singly: ClassVar[bool] = False

    @abc.abstractmethod
    def layout(self, structure: Structure, halts: bool) -> Layout:
        """How the network is to be laid out. This is also the place to refuse it."""

    @abc.abstractmethod
    def run(
        self, model: Model, lanes: Lanes, horizon: Float[Array, ""], steps: int | Int[Array, ""]
    ) -> Lanes:
        """Take `steps` steps.

        A step must leave a lane untouched unless `t < stop`, so that no run depends on how steps
        are grouped, and `counts` must be right for the time `stop` once `t` has reached it.
        """

    def fresh_memory(self, model: Model, lanes: Lanes) -> Any:
        """`Lanes.memory` at the start of a run."""
        return None

    def renewed_memory(self, model: Model, lanes: Lanes) -> Any:
        """`Lanes.memory` after a change of mode."""
        return lanes.memory

    def strays(self, lanes: Lanes) -> Any:
        """Running totals of how far each lane has gone where the method does not hold, if any."""
        return None

    def review(self, structure: Structure, strays: Any) -> Int[Array, ""] | Status:
        """The status, given all runs' `strays` at each output. With concrete ones it raises."""
        return Status.OK

    def service_cost(self, layout: Layout) -> float:
        """The time that serving the lanes takes, in steps."""
        return 1.0

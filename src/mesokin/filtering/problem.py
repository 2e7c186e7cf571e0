"""A filtering problem as the user gave it."""

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.noise.reduction import reduction
from mesokin.noise.sde import FunctionSde, NetworkSde, Sde, SlowScaleSde
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import Wiring, column_input
from mesokin.process.population import Population
from mesokin.process.priors import Prior
from mesokin.process.state_space import StateSpace


class FilterProblem(eqx.Module):
    """Everything that a filter computes from."""

    model: Network | StateSpace
    observation: Observation
    data: Data
    key: PRNGKeyArray | None
    start: Population
    process_noise: Float[Array, "states states"] | None
    priors: tuple[Prior, ...]
    estimated: tuple[str, ...] = eqx.field(static=True)
    wiring: Wiring = eqx.field(static=True)

    @property
    def states(self) -> tuple[str, ...]:
        return self.model.species if isinstance(self.model, Network) else self.model.states

    @property
    def assigned(self) -> tuple[str, ...]:
        """The parameters that events change."""
        return self.model.structure.assigned if isinstance(self.model, Network) else ()

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names that results give, but for the observables."""
        own = self.model.structure.outputs if isinstance(self.model, Network) else self.states
        return (*own, *self.assigned, *self.estimated)

    def sde(self, ts: Array, columns: Named, fast: tuple[str, ...] = ()) -> Sde:
        """The equations of the individual with these times and columns."""
        model = self.model
        if isinstance(model, StateSpace):
            sde, kinds = FunctionSde(model, {}), {}
        else:
            sde = NetworkSde(model, model.kinetics(), self.process_noise)
            kinds = {name: course.kind for name, course in model.inputs.items()}
            if fast:
                slow_scale = reduction(model.structure, "ssLNA", fast, False)
                sde = SlowScaleSde(model, sde.kinetics, None, slow_scale)
        inputs = {
            name: column_input(ts, columns[column], kinds.get(name, "linear"))
            for name, column in self.wiring.inputs
        }
        return sde.set(inputs)

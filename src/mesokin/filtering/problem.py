"""A filtering problem as the user gave it."""

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.network.network import Network
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import Wiring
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
    def outputs(self) -> tuple[str, ...]:
        """The names that results give, but for the observables."""
        own = self.model.structure.outputs if isinstance(self.model, Network) else self.states
        return (*own, *self.estimated)

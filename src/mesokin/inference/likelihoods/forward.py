"""The levels of description at which a likelihood can solve a network."""

import abc
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
from jaxtyping import Array, Float

from mesokin.deterministic.ode import ode
from mesokin.deterministic.steady.state import steady_state
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.noise.linear import hlna, lna, sslna
from mesokin.noise.result import Noise
from mesokin.process.population import Start
from mesokin.results.solution import Solution

Times = Float[Array, " times"] | None


class ForwardModel(eqx.Module):
    """A way to solve a network at the times `ts` or, without them, for its stationary state."""

    title: ClassVar[str]

    @abc.abstractmethod
    def solve(self, net: Network, ts: Times, start: Start) -> Any: ...

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        """With choices that suffice for these concrete values. Those that still do are kept."""
        return self

    def review(self, net: Network, ts: Times, start: Start) -> None:
        """Warn if the approximation is poor at these concrete values."""


class RateEquations(ForwardModel):
    """The likelihood of population averages: all that scatters them is measurement noise."""

    title: ClassVar[str] = "rate equations"

    def solve(self, net: Network, ts: Times, start: Start) -> Solution:
        return steady_state(net) if ts is None else ode(net, ts, start=start)


class LNA(ForwardModel):
    """The likelihood of snapshots or statistics under the linear noise approximation."""

    title: ClassVar[str] = "LNA"

    def solve(self, net: Network, ts: Times, start: Start) -> Noise:
        return lna(net, ts, start=start)


class SSLNA(ForwardModel):
    """As `LNA`, for the slow species alone. By default the `fast` ones are chosen at the start."""

    fast: tuple[str, ...] | None = eqx.field(static=True)

    title: ClassVar[str] = "ssLNA"

    def __init__(self, fast: Iterable[str] | str | None = None) -> None:
        self.fast = None if fast is None else as_names(fast)

    def solve(self, net: Network, ts: Times, start: Start) -> Noise:
        return sslna(net, ts, fast=self.fast, start=start)

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        return type(self)(sslna(net, ts, start=start).fast) if self.fast is None else self

    def review(self, net: Network, ts: Times, start: Start) -> None:
        self.solve(net, ts, start)


class HLNA(SSLNA):
    """As `SSLNA`, with the noise of the heuristic reduction. It shows that shortcut's bias."""

    title: ClassVar[str] = "hLNA"

    def solve(self, net: Network, ts: Times, start: Start) -> Noise:
        return hlna(net, ts, fast=self.fast, start=start)

"""The forward models of linear noise, for snapshots of large numbers and for statistics."""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import equinox as eqx

from mesokin.inference.likelihoods.gaussian_rows import LinearNoiseTerm
from mesokin.inference.likelihoods.mixed.snapshots import MixedNoiseTerm
from mesokin.inference.likelihoods.rows import DataRows
from mesokin.inference.likelihoods.term import ForwardModel, Times
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.noise.linear import hlna, lna, sslna
from mesokin.noise.result import Noise
from mesokin.observation.observables import Observation
from mesokin.process.population import Start


def _choice(default: Any = None) -> Any:
    return eqx.field(static=True, default=default, kw_only=True, repr=False)


class LNA(ForwardModel):
    """The likelihood of snapshots or statistics under the linear noise approximation.

    Args:
        mixture: Whether a snapshot of cells that differ is a mixture of their Gaussians. If not, it
            is one Gaussian with the same moments.
    """

    mixture: bool = _choice(True)
    _stages: Any = _choice()
    _quadrature: Any = _choice()
    _adapts: bool = _choice(False)
    # Whether its rest is all that the data see, or is the start of a time course.
    _settled: bool = _choice(False)
    _starts: bool = _choice(False)

    title: ClassVar[str] = "LNA"
    statistics: ClassVar[tuple[str, ...]] = ("mean", "variance", "fano", "cv", "spectrum")

    def __init__(self, *, mixture: bool = True) -> None:
        self.mixture = mixture

    @property
    def chooses(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._adapts

    def _with(self, **fields: Any) -> Self:
        new = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(new, name, value)
        return new

    def _options(self, start: Start) -> dict[str, Any]:
        choices = {"stages": self._stages, "quadrature": self._quadrature}
        return {"start": start, "sampling": self.sampling, **choices}

    def solve(self, net: Network, ts: Times, start: Start) -> Noise:
        return lna(net, ts, **self._options(start))

    def watching(self, net: Network, names: Iterable[str]) -> Self:
        return self._with(_adapts=_has_choices(net))

    def term(self, net: Network, observation: Observation, rows: DataRows, settled: bool) -> Any:
        forward = self.watching(net, ())._with(_settled=settled)
        if net.structure.varied:
            return MixedNoiseTerm.of(forward, rows, settled, mixture=self.mixture)
        return LinearNoiseTerm.of(forward, rows, settled)

    def at_equilibrium(self, net: Network) -> Self:
        return self._with(_starts=not self._settled)

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        structure, course = net.structure, ts is not None
        # Otherwise the delay LNA serves, which also lets the CV of a delay be fitted.
        staged = course or self._starts or structure.division or isinstance(self, SSLNA)
        if not (
            structure.varied or (structure.steps and staged) or (structure.division and course)
        ):
            return self
        noise = self._with(_quadrature=None).solve(net, ts, start)
        options = filter(None, (self._quadrature, noise.quadrature))
        quadrature = max(options, key=lambda x: sum(x.orders), default=None)
        return self._with(_stages=noise.stages or None, _quadrature=quadrature)


def _has_choices(net: Network) -> bool:
    return bool(net.structure.steps or net.structure.varied or net.structure.division)


class SSLNA(LNA):
    """As `LNA`, for the slow species alone. By default the `fast` ones are chosen at the start."""

    fast: tuple[str, ...] | None = eqx.field(static=True, default=None)

    title: ClassVar[str] = "ssLNA"

    def __init__(self, fast: Iterable[str] | str | None = None, *, mixture: bool = True) -> None:
        self.fast, self.mixture = None if fast is None else as_names(fast), mixture

    @property
    def chooses(self) -> bool:
        return True

    def solve(self, net: Network, ts: Times, start: Start) -> Noise:
        return sslna(net, ts, fast=self.fast, **self._options(start))

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        fast = sslna(net, ts, **self._options(start)).fast if self.fast is None else self.fast
        return super(SSLNA, self._with(fast=fast)).chosen(net, ts, start)

    def review(self, net: Network, ts: Times, start: Start) -> None:
        self.solve(net, ts, start)


class HLNA(SSLNA):
    """As `SSLNA`, with the noise of the heuristic reduction. It shows that shortcut's bias."""

    title: ClassVar[str] = "hLNA"

    def solve(self, net: Network, ts: Times, start: Start) -> Noise:
        return hlna(net, ts, fast=self.fast, **self._options(start))

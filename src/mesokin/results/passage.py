"""The times at which runs first met a condition."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.errors import SolveError
from mesokin.numerics.tracing import is_traced
from mesokin.results import plots
from mesokin.results.batch import over_members
from mesokin.results.ensemble import Ensemble
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Passage(Result):
    """First-passage times. `probability`, `cdf` and `mean` can be differentiated."""

    # One value for each run, at t_max: its passage time, or -1 if it had none.
    _runs: Ensemble
    condition: str = eqx.field(static=True)

    @property
    def status(self) -> Int[Array, ""]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._runs.status

    @property
    def firings(self) -> Int[Array, " runs"]:
        """The reactions fired in each run."""
        return self._runs.firings

    @property
    def t_max(self) -> Float[Array, ""]:
        return self._runs.ts[..., 0]

    @property
    def times(self) -> Float[Array, " runs"]:
        """Each run's passage time, or infinity if it had none by `t_max`."""
        times = self._runs.values.array[..., 0, 0]
        return jnp.where(times < 0, jnp.inf, times)

    def cdf(self, ts: ArrayLike) -> Array:
        """The fraction of runs that have passed by each time. NaN beyond `t_max`."""
        ts = jnp.asarray(ts, float)
        passed = self._runs.expect(lambda run: (run.array[0, 0] >= 0) & (run.array[0, 0] <= ts))
        return passed + jnp.where(ts > self.t_max, jnp.nan, 0.0)

    @property
    def probability(self) -> Float[Array, ""]:
        """The fraction of runs that have passed by `t_max`."""
        return self.cdf(self.t_max)

    @property
    def stderr(self) -> Float[Array, ""]:
        """The standard error of `probability`. If no run or all passed, it is that of one run."""
        p, n = self.probability, self._runs.n
        return jnp.sqrt(jnp.maximum(p * (1 - p), 1 / (n + 1)) / n)

    @property
    def mean(self) -> Float[Array, ""]:
        """The mean passage time, which is known only if every run has passed."""
        missing = self._runs.expect(lambda run: run.array[0, 0] < 0)
        mean = self._runs.expect(lambda run: run.array[0, 0]) * jnp.where(missing > 0, jnp.nan, 1.0)
        if not is_traced(mean) and missing > 0:
            raise SolveError(
                f"{float(missing):.2%} of the runs had not passed by t_max, so the mean passage "
                "time is unknown: raise t_max"
            )
        return mean

    def _title(self) -> str:
        return f"First passage to {self.condition}: {self._runs.n:,} runs"

    def _table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame({"time": np.asarray(self.times)}).rename_axis(index="run")

    def _summary(self) -> "pd.DataFrame":
        import pandas as pd

        quartiles = np.quantile(np.asarray(self.times), [0.25, 0.5, 0.75], method="inverted_cdf")
        rows = [f"probability by {float(self.t_max):g}", "its stderr", "25% by", "50% by", "75% by"]
        values = [float(self.probability), float(self.stderr), *quartiles]
        return pd.DataFrame({"value": values}, index=pd.Index(rows))

    @over_members
    def plot(self, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the fraction of runs that have passed against time."""
        ts = np.linspace(0, float(self.t_max), 401)
        return plots.time_course(ts, {self.condition: self.cdf(ts)}, ax, "fraction passed", style)

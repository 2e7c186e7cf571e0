"""One individual's data as the rows that a filter steps through."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import ModelError
from mesokin.network.expression import COMPARISONS, Call, Expr, walk
from mesokin.network.functions import Function
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import format_expression


class Row(NamedTuple):
    """A stretch of time, and the columns of the data at its end. NaN is missing.

    Attributes:
        moved: Whether it ends later than the filter began.
    """

    number: Int[Array, "*rows"]
    moved: Bool[Array, "*rows"]
    start: Float[Array, "*rows"]
    end: Float[Array, "*rows"]
    measured: Float[Array, "*rows observables"]
    covariates: Float[Array, "*rows covariates"]

    @property
    def present(self) -> Bool[Array, "*rows observables"]:
        return ~jnp.isnan(self.measured)


def without_padding(ts: Float[Array, " times"]) -> Float[Array, " times"]:
    """The times with the last one repeated in place of NaN."""
    return jnp.where(jnp.isnan(ts), jnp.nanmax(ts, initial=0.0), ts)


def build_rows(
    ts: Float[Array, " times"],
    measured: Float[Array, "times observables"],
    covariates: Float[Array, "times covariates"],
    breaks: Float[Array, " breaks"],
    block: int,
) -> tuple[Row, Int[Array, " times"]]:
    """Rows that end at each time and each break, in whole blocks, and where the times are."""
    measured = jnp.where(jnp.isnan(ts)[:, None], jnp.nan, measured)
    ts = without_padding(ts)
    origin = jnp.minimum(ts[0], 0.0)
    spare = jnp.full(-(len(ts) + len(breaks)) % block, ts[-1])
    breaks = jnp.where(breaks < origin, origin, jnp.minimum(breaks, ts[-1]))
    ends = jnp.concatenate([ts, breaks, spare])
    order = jnp.argsort(ends, stable=True)
    ends = ends[order]
    columns = (jnp.take(x, order, axis=0, fill_value=jnp.nan) for x in (measured, covariates))
    rows = Row(jnp.arange(len(ends)), ends > origin, jnp.append(origin, ends[:-1]), ends, *columns)
    return rows, jnp.argsort(order)[: len(ts)]


def switch_times(structure: Structure) -> tuple[Expr, ...]:
    """The times at which a rate jumps. They must end a row, or they would have no derivative."""
    read, moving = structure.reads(structure.rates), {"t", *structure.species, *structure.inputs}
    laws = [rate for rate in structure.rates if not isinstance(rate, Function)]
    laws += [expr for name, expr in structure.running.items() if name in read]
    times = []
    for node in (node for law in laws for node in walk(law) if isinstance(node, Call)):
        if node.op in (*COMPARISONS, "floor", "ceil", "mod") and "t" in structure.reads([node]):
            others = [arg for arg in node.args if arg != "t"]
            if node.op not in COMPARISONS or len(others) != 1 or moving & structure.reads(others):
                raise ModelError(
                    f"this filter cannot tell when `{format_expression(node)}` jumps: compare t "
                    'itself with a constant, or use an Input with kind="step"'
                )
            times += others
    return tuple(dict.fromkeys(times))


def break_times(kinetics: Kinetics) -> Float[Array, " breaks"]:
    """Where the rates are not smooth in time: at switches and at the knots of inputs."""
    scope = kinetics.scope(kinetics.at_start)
    switches = jnp.array([scope.value(time) for time in switch_times(kinetics.structure)], float)
    return jnp.concatenate([switches, *(course.ts for course in kinetics.inputs.values())])

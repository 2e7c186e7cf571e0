"""What all results share."""

import abc
from typing import TYPE_CHECKING, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.numerics.tracing import is_traced
from mesokin.process.starts import Sample
from mesokin.process.status import Status, raise_if_concrete
from mesokin.results import batch, tables
from mesokin.results.units import Units

if TYPE_CHECKING:
    import pandas as pd

_MEMBERS_PRINTED = 5


class _HasStatus:
    # Declared outside the dataclass, so that each result places the field itself or computes it.
    status: Int[Array, ""]


class Result(eqx.Module, _HasStatus):
    """A pytree of named arrays with a status, which prints as a table."""

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the computation succeeded. Only under a transform can it be false."""
        return jnp.asarray(self.status) == Status.OK

    def checked(self) -> Self:
        """This result, or the error for its status if its values are concrete.

        Where microseconds count, call it on the class: Equinox is slow to bind a method.
        """
        raise_if_concrete(self.status, self)
        return self

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Units]:
        """The mean, covariance and units with which this result serves as `start=`."""
        raise ModelError(
            f"this {type(self).__name__} is not a stationary result, so it cannot be a start: "
            "use steady_state(net), lna(net) or a mapping from species to values"
        )

    def as_sample(self) -> Sample | None:
        """The states that a start is drawn from, if the result knows more than its moments."""
        return None

    @abc.abstractmethod
    def _title(self) -> str: ...

    @abc.abstractmethod
    def _table(self) -> "pd.DataFrame": ...

    def _summary(self) -> "pd.DataFrame":
        return self._table()

    def _notes(self) -> list[str]:
        return []

    def _require_single(self) -> None:
        if np.ndim(self.status):
            raise ModelError(
                "this result holds a batch: pick a member with jax.tree.map(lambda x: x[i], result)"
            )

    def to_dataframe(self) -> "pd.DataFrame":
        """The result as a pandas table. That of a batch has an outer index of its members."""
        if np.ndim(self.status):
            return tables.keeping_text(batch.stacked(self, lambda member: member._table()))
        return tables.keeping_text(self._table())

    def __repr__(self) -> str:
        kind = type(self).__name__
        if is_traced(self) or not eqx.is_array(self.status):
            return f"<{kind}, traced>"
        if np.ndim(self.status):
            title = f"{kind}, batch of shape {self.status.shape}, {np.sum(~self.ok)} failed"
            if not np.any(self.ok):
                return f"<{title}>"
            table = batch.stacked(self, lambda member: member._summary(), _MEMBERS_PRINTED)
            more = ["to_dataframe() has the rest."] * bool(np.sum(self.ok) > _MEMBERS_PRINTED)
            return "\n".join([title, _printed(table), *more])
        if not self.ok:
            return f"<{kind}, failed: {Status(int(self.status)).message}>"
        return "\n".join([self._title(), _printed(self._summary()), *self._notes()])


def _printed(table: "pd.DataFrame") -> str:
    return table.to_string(float_format="{:.6g}".format, max_rows=40, min_rows=12, max_cols=12)

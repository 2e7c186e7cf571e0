"""Room for the delayed steps under way, which a plain call finds by itself."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from mesokin.errors import SolveError
from mesokin.process.status import Status

Found = TypeVar("Found")

# Each attempt compiles anew, so the room grows in few large steps, up to half a gigabyte a queue.
_GROWTH, _MOST_PLACES = 16, 2**26


def with_enough_room(attempt: Callable[[Any], Found], method: Any, growth: int = _GROWTH) -> Found:
    """`attempt(method)`, begun again with a larger `queue` whenever it raises for a full one."""
    while True:
        try:
            return attempt(method)
        except SolveError as error:
            if error.cause != Status.QUEUE_FULL.cause:
                raise
            if method.queue + 1 >= _MOST_PLACES:
                remedy = "lower volume= (the molecules per unit), or use lna"
                message = f"over {method.queue:,} delayed steps are under way in one run: {remedy}"
                raise SolveError(message, error.cause) from None
            places = min(growth * (method.queue + 1), _MOST_PLACES)
            method = dataclasses.replace(method, queue=places - 1)

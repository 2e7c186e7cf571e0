"""What a method is: a way to carry what is known of a cell to a later time, and across a jump."""

from typing import Protocol, TypeVar

from mesokin.process.schedule import Leg

Known = TypeVar("Known")


class Method(Protocol[Known]):
    """What it knows may be a point, a Gaussian, a distribution over states, or particles.

    Its choices of shape are made before it is built, and `features` says which networks it takes.
    A time course is then a scan of `travel`, and a filter is `travel` and an update.
    """

    def advance(self, known: Known, leg: Leg) -> Known:
        """From the start of a leg to its end, under smooth equations."""
        ...

    def across(self, known: Known, leg: Leg) -> Known:
        """From the leg's epoch into the following one, which may be the same."""
        ...


def travel(method: Method[Known], known: Known, leg: Leg) -> Known:
    """Along a leg, and across any jump at its end."""
    return method.across(method.advance(known, leg), leg)

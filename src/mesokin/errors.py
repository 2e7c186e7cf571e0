"""The errors and warnings that mesokin raises."""

import difflib
import re
from collections.abc import Iterable


class MesokinError(Exception):
    """The base of every error that names a fault in a model, a call or a solve."""


class ModelError(MesokinError, ValueError):
    """A model or an argument is malformed, or is outside what a method can treat."""


class SolveError(MesokinError, RuntimeError):
    """A method failed on these values. Under a transform it gives NaN and a status instead.

    Attributes:
        cause: The message without its remedy, for a caller that has another.
    """

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause or message


class TooLargeError(ModelError):
    """The master equation needs more states or more work than its limits allow."""


class UnreliableError(SolveError):
    """An estimate failed its diagnostics, which `diagnostics` holds."""

    def __init__(self, message: str, diagnostics: object = None) -> None:
        super().__init__(message)
        self.diagnostics = diagnostics


class UnknownNameError(ModelError, KeyError):
    """A name is not in the network or result."""

    def __str__(self) -> str:
        # KeyError would put the whole message in quotes.
        return str(self.args[0])


class NamedValueError(ModelError):
    """The value of one name is missing or wrong. A reader can add the line where it stands."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name = name

    def __str__(self) -> str:
        return str(self.args[1])


class MesokinWarning(UserWarning):
    """A result was computed as asked, but the approximation behind it is poor."""


def unknown_name(name: object, known: Iterable[str], kind: str = "name") -> UnknownNameError:
    """An error for `name` that suggests the nearest of the `known` names."""
    # Names that start with # are the library's own.
    known = [x for x in known if not str(x).startswith("#")]
    if match := nearest(str(name), known):
        hint = f"did you mean {match!r}?"
    else:
        hint = f"the choices are {listing(known)}" if known else "there are none"
    return UnknownNameError(f"unknown {kind} {name!r}: {hint}")


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    by_case = {candidate.lower(): candidate for candidate in known}
    matches = [k for k in by_case if name.lower() in (k, *re.split(r"[\W_]+", k))]
    matches = sorted(matches, key=len) or difflib.get_close_matches(name.lower(), by_case, 1, 0.5)
    return by_case[matches[0]] if matches else None


def listing(names: Iterable[str], most: int = 10) -> str:
    """Names joined for a message, cut short when there are many."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

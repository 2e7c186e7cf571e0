"""Names for a network, from the identifiers of a file."""

from collections.abc import Container, Iterable

from mesokin.network.syntax import RESERVED


def unused_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, with as many trailing underscores as make it neither reserved nor taken."""
    while wanted in RESERVED or wanted in taken:
        wanted += "_"
    return wanted


def network_names(identifiers: Iterable[str]) -> dict[str, str]:
    """The name of each identifier: itself, unless mesokin reserves it."""
    known = dict.fromkeys(identifiers)
    return {name: unused_name(name, known) if name in RESERVED else name for name in known}

"""Names for a network, from the identifiers of a file."""

from collections.abc import Iterable

from mesokin.network.text.syntax import RESERVED, unused_name


def network_names(identifiers: Iterable[str]) -> dict[str, str]:
    """The name of each identifier: itself, unless mesokin reserves it."""
    known = dict.fromkeys(identifiers)
    return {name: unused_name(name, known) if name in RESERVED else name for name in known}

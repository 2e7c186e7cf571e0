"""SBML ids, which are ASCII and share one namespace, for a network's names."""

import collections
import re
import unicodedata
from collections.abc import Iterable

# Legal ids, which other tools nevertheless take for the constant or the clock.
_MISREAD = frozenset(
    {"time", "pi", "avogadro", "exponentiale", "true", "false"}
    | {"inf", "infinity", "nan", "notanumber"}
)


class Ids:
    """Hands out distinct ids.

    Attributes:
        of: The id of each of the network's names: the name itself, where that is safe.
    """

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self._taken = {name for name in names if _spelt(name) == name}
        self._uses: collections.Counter[str] = collections.Counter()
        self.of = {name: name if _spelt(name) == name else self.new(name) for name in names}

    def new(self, wanted: str) -> str:
        """An id like `wanted` that nothing else has."""
        stem = identifier = _spelt(wanted)
        while identifier in self._taken:
            self._uses[stem] += 1
            identifier = f"{stem}_{self._uses[stem] + 1}"
        self._taken.add(identifier)
        return identifier


def _spelt(name: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    word = "".join(map(_letter, letters))
    if word.lower() in _MISREAD:
        return f"{word}_"
    return word if word.isidentifier() else f"_{word}"


def _letter(character: str) -> str:
    if character.isascii():
        return character if character.isalnum() else "_"
    if greek := re.fullmatch(r"GREEK (\w+) LETTER (\w+)", unicodedata.name(character, "")):
        word = greek[2].lower().replace("lamda", "lambda")
        return word.capitalize() if greek[1] == "CAPITAL" else word
    return f"u{ord(character):04x}"

"""The network's text form inside its SBML, for all that SBML cannot say.

SBML has no Unicode ids, no inputs, and no law that is k x² as a rate and k n (n - 1) as a
propensity. Other tools keep annotations when they edit a model, so the text carries a digest of
the SBML that it stands for, and is believed only while that still holds.
"""

import hashlib
import warnings
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from jaxtyping import ArrayLike

from mesokin.errors import MesokinWarning
from mesokin.formats.crn import written_values
from mesokin.formats.sbml.export.elements import node
from mesokin.network.network import Network

_NAMESPACE = "urn:mesokin:network"
# The free values, which may be edited: they are read from the SBML.
_VALUES = ("value", "size", "initialAmount", "initialConcentration")
_WITHOUT_MEANING = ("annotation", "notes", "metaid", "sboTerm", "xmlns", "type")


def annotate(model: Element, text: str) -> None:
    """Add the text form to the finished `<model>`."""
    attributes = {"xmlns:mesokin": _NAMESPACE, "digest": _digest(model, text)}
    model.insert(0, node("annotation", node("mesokin:network", text=f"\n{text}", **attributes)))


def read_annotated(sbml: str, volume: ArrayLike | None) -> Network | None:
    """The network that was written, if this is our own SBML with at most its values changed."""
    # Whatever is wrong with the XML, the general reader names it.
    if _NAMESPACE not in sbml or "<!DOCTYPE" in sbml:
        return None
    try:
        model = ElementTree.fromstring(sbml).find("{*}model")
    except ElementTree.ParseError:
        return None
    if model is None or (note := model.find(f"{{*}}annotation/{{{_NAMESPACE}}}network")) is None:
        return None
    if note.get("digest") != _digest(model, note.text or ""):
        warnings.warn(
            "the model was changed after mesokin wrote it, so it is read as any other SBML: names "
            "are its ids, and a law such as k A^2 has the propensity k n^2, not k n (n - 1)",
            MesokinWarning,
            stacklevel=5,
        )
        return None
    net = Network.parse(note.text or "")
    free = {k: v for k, v in written_values(net).items() if isinstance(v, float)}
    try:
        found = {x.get("name", ""): float(v) for x in model.iterfind("*/*") for v in _values(x)}
    except ValueError:
        return None
    edited = {k: v for k, v in found.items() if free.get(k, v) != v}
    return net.set(edited | ({} if volume is None else {"volume": volume}))


def _values(element: Element) -> list[str]:
    return [value for key, value in element.items() if key in _VALUES]


def _digest(model: Element, text: str) -> str:
    words = [*_meaning(model), *map(str.strip, text.strip().splitlines())]
    return hashlib.sha256("\n".join(words).encode()).hexdigest()


def _meaning(element: Element) -> Iterator[str]:
    """The element as words that stay the same when libsbml reads and saves it."""
    tag = element.tag.rpartition("}")[2]
    if tag in _WITHOUT_MEANING:
        return
    yield f"<{tag}"
    for key, value in sorted(element.items()):
        if key not in _WITHOUT_MEANING:
            yield key if key in _VALUES else f"{key}={_rounded(value)}"
    if tag == "cn":
        separator = "e" if element.get("type") == "e-notation" else "/"
        yield _rounded(separator.join(part.strip() for part in element.itertext()))
    else:
        yield (element.text or "").strip()
        for child in element:
            yield from _meaning(child)
    yield ">"


def _rounded(word: str) -> str:
    try:
        return f"{float(word):.15g}"
    except ValueError:
        return word

"""Elements and attribute values as SBML spells them."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element


def node(tag: str, /, *children: Element, text: str | None = None, **attributes: str) -> Element:
    element = Element(tag, attributes)
    element.extend(children)
    element.text = text
    return element


def list_of(kind: str, children: Iterable[Element]) -> list[Element]:
    """The `listOf` element, or none if it would be empty."""
    element = node(f"listOf{kind}", *children)
    return [element] if len(element) else []


def flag(value: bool) -> str:
    return "true" if value else "false"


def number(value: float) -> str:
    return repr(value).removesuffix(".0").replace("inf", "INF").replace("nan", "NaN")

"""From text to a libsbml document that was read without error."""

import re
from typing import Any, TypeAlias

import libsbml

from mesokin.errors import ModelError

# libsbml has no type stubs.
Element: TypeAlias = Any

# Faults in annotations and notes, which are common in real files and have no bearing on the model.
_HARMLESS = {*range(10401, 10405), *range(10801, 10806)}
_DOCTYPE = re.compile(r"(?:\s|<\?.*?\?>|<!--.*?-->)*+<!DOCTYPE", re.DOTALL)


def parse_document(text: str) -> Element:
    """The document. Keep it for as long as its elements are in use: it owns their memory."""
    if not text.strip():
        raise ModelError("the file is empty")
    # Entities are the only way in which XML can make a parser fetch or expand anything.
    if _DOCTYPE.match(text):
        raise ModelError("it has a DOCTYPE, which SBML never needs: is it a saved web page?")
    if not re.search(r"<([\w.-]+:)?sbml\b", text):
        raise ModelError("it is not SBML: there is no <sbml> element")
    document: Element = libsbml.readSBMLFromString(_with_plain_declaration(text))
    for i in range(document.getNumErrors()):
        error = document.getError(i)
        if (error.isError() or error.isFatal()) and error.getErrorId() not in _HARMLESS:
            raise ModelError(f"line {error.getLine()}: not valid SBML: {_cause(error)}")
    if document.getModel() is None:
        raise ModelError("the SBML document holds no model")
    return document


def describe(element: Element) -> str:
    """How a message refers to an element."""
    kind = re.sub("([A-Z])", r" \1", element.getElementName()).lower()
    # The id of a rule or an assignment is that of its target.
    if not element.getId():
        return f"the {kind} on line {element.getLine()}"
    return f"{kind} {'for ' if kind.endswith(('rule', 'assignment')) else ''}{element.getId()}"


def _with_plain_declaration(text: str) -> str:
    # The text is already decoded. Left to add a declaration itself, libsbml shifts line numbers.
    rest = re.sub(r"\A(\s*)<\?xml\s[^>]*\?>", r"\1", text)
    return f'<?xml version="1.0" encoding="UTF-8"?>{rest}'


def _cause(error: Element) -> str:
    # The full message quotes the specification, and ends with what is wrong in this file.
    detail = re.split(r"\nReference:.*", error.getMessage())[-1]
    detail = re.sub(r"To represent infinity.*|http://www\.sbml\.org/\S*", "", detail)
    return detail.strip() or error.getShortMessage()

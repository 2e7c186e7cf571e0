"""From text to a libsbml document that was read without error."""

import re
from typing import Any, NoReturn, TypeAlias
from xml.parsers import expat

import libsbml

from mesokin.errors import ModelError
from mesokin.network.limits import check_length

_COMMENT_OR_ROOT = re.compile(r"<!--.*?-->|(?P<root><sbml\s[^>]*>)", re.DOTALL)
_LEVEL_3 = r"http://www\.sbml\.org/sbml/level3/version(?P<version>\d)"
_CORE = re.compile(rf"""\sxmlns\s*=\s*["']{_LEVEL_3}/core["']""")
_PACKAGE = re.compile(rf"""xmlns:(?P<prefix>\w+)\s*=\s*["'](?P<uri>{_LEVEL_3}/\w+/version\d)""")
_VALUE = r"""\s*=\s*["'][^"']*["']"""

# libsbml has no type stubs.
Element: TypeAlias = Any

MAX_TAGS = 10_000_000
# libsbml recurses through nested elements, and through the operands of a sum, which it nests in
# pairs. Far past these limits it overruns the stack and takes the process with it.
MAX_NESTING = 1_000
MAX_OPERANDS = 10_000

# Faults in annotations and notes, which are common in real files and have no bearing on the model.
_HARMLESS = {*range(10401, 10405), *range(10801, 10806)}
# Likewise the faults in packages that we do not read, since they cannot change the dynamics.
_DESCRIPTIVE = ("fbc", "groups", "layout", "render")


def with_plain_root(text: str) -> str:
    """A Level 3 document with the level of its namespace, and only the packages that it uses."""
    found = next((match for match in _COMMENT_OR_ROOT.finditer(text) if match["root"]), None)
    if found is None or (core := _CORE.search(root := found["root"])) is None:
        return text
    body = text[found.end() :]
    if re.search(r"""\slevel\s*=\s*["']2""", root):
        root = re.sub(rf"(?<=\s)level{_VALUE}", 'level="3"', root)
        root = re.sub(rf"(?<=\s)version{_VALUE}", f'version="{core["version"]}"', root)
    for package in _PACKAGE.finditer(root):
        prefix = package["prefix"]
        # The package distrib is also used by its symbols, whose addresses are not in its namespace.
        if not re.search(rf"[<\s]{prefix}:\w|{re.escape(package['uri'])}|/symbols/{prefix}/", body):
            root = re.sub(rf"(?<=\s)(?:xmlns:{prefix}|{prefix}:required){_VALUE}", "", root)
    return text[: found.start()] + root + body


def parse_document(text: str) -> Element:
    """The document. Keep it for as long as its elements are in use: it owns their memory."""
    check_length(text)
    if not text.strip():
        raise ModelError("the file is empty")
    text = _with_plain_declaration(text)
    _screen(text)
    document: Element = libsbml.readSBMLFromString(with_plain_root(text))
    raise_first_error(document)
    if document.getModel() is None:
        raise ModelError("the SBML document holds no model")
    return document


def raise_first_error(document: Element) -> None:
    """Raise for the first fault that libsbml has logged, if there is one that matters."""
    for i in range(document.getNumErrors()):
        error = document.getError(i)
        harmless = error.getErrorId() in _HARMLESS or error.getPackage() in _DESCRIPTIVE
        if (error.isError() or error.isFatal()) and not harmless:
            raise ModelError(f"line {error.getLine()}: not valid SBML: {_cause(error)}")


def describe(element: Element) -> str:
    """How a message refers to an element."""
    kind = re.sub("([A-Z])", r" \1", element.getElementName()).lower()
    # The id of a rule or an assignment is that of its target.
    if not element.getId():
        return f"the {kind} on line {element.getLine()}"
    return f"{kind} {'for ' if kind.endswith(('rule', 'assignment')) else ''}{element.getId()}"


def _with_plain_declaration(text: str) -> str:
    # The text is already decoded. Left to add a declaration itself, libsbml shifts line numbers.
    rest = re.sub(r"\A(\s*)<\?xml\s[^>]*\?>", r"\1", text.removeprefix("\ufeff"))
    return f'<?xml version="1.0" encoding="UTF-8"?>{rest}'


def _screen(text: str) -> None:
    """Refuse what is not XML, or is not safe to hand to libsbml."""
    if text.count("<") > MAX_TAGS:
        raise ModelError(f"it is too large: the limit is {MAX_TAGS:,} XML tags")
    parser = expat.ParserCreate()
    # For each open element, its children so far and how deep libsbml's tree for them can be.
    chain: list[list[int]] = []

    def refuse(cause: str) -> NoReturn:
        raise ModelError(f"line {parser.CurrentLineNumber}: {cause}")

    def doctype(*_: object) -> None:
        # Entities are the only way in which XML can make a parser fetch or expand anything.
        raise ModelError("it has a DOCTYPE, which SBML never needs: is it a saved web page?")

    def start(tag: str, _: object) -> None:
        if not chain and tag.rpartition(":")[2] != "sbml":
            raise ModelError("it is not SBML: there is no <sbml> element")
        if len(chain) >= MAX_NESTING:
            refuse(f"it is nested too deeply: the limit is {MAX_NESTING:,} XML elements")
        chain.append([0, 0])

    def end(tag: str) -> None:
        children, depth = chain.pop()
        if tag.endswith("apply") and (depth := depth + children - 1) > MAX_OPERANDS:
            refuse(f"an operator and those inside it have more than {MAX_OPERANDS:,} operands")
        if chain:
            chain[-1] = [chain[-1][0] + 1, max(chain[-1][1], depth)]

    parser.StartDoctypeDeclHandler = doctype
    parser.StartElementHandler, parser.EndElementHandler = start, end
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        refuse(f"not valid SBML: the XML is malformed ({expat.ErrorString(error.code)})")


def _cause(error: Element) -> str:
    # The full message quotes the specification, and ends with what is wrong in this file.
    detail = re.split(r"\nReference:.*", error.getMessage())[-1]
    detail = re.sub(r"To represent infinity.*|http://www\.sbml\.org/\S*", "", detail)
    return detail.strip() or error.getShortMessage()

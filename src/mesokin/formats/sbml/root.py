"""What tools declare on the `<sbml>` element but do not mean, and libsbml would refuse."""

import re

_COMMENT_OR_ROOT = re.compile(r"<!--.*?-->|(?P<root><sbml\s[^>]*>)", re.DOTALL)
_LEVEL_3 = r"http://www\.sbml\.org/sbml/level3/version(?P<version>\d)"
_CORE = re.compile(rf"""\sxmlns\s*=\s*["']{_LEVEL_3}/core["']""")
_PACKAGE = re.compile(rf"""xmlns:(?P<prefix>\w+)\s*=\s*["'](?P<uri>{_LEVEL_3}/\w+/version\d)""")
_VALUE = r"""\s*=\s*["'][^"']*["']"""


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

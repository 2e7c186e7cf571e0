"""From Antimony to SBML, through the `antimony` package."""

import importlib.util
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

from mesokin.errors import ModelError

# The package is native code, which past these would run for hours or overflow its stack.
MAX_CHARACTERS = 2_000_000
MAX_OPERATORS = 5_000
MAX_BRACKETS = 500

_IMPORT = re.compile(r"(?<![A-Za-z0-9_])import(?![A-Za-z0-9_])")
_PROSE = re.compile(r'```.*?(?:```|\Z)|"[^"\n]*"|/\*.*?(?:\*/|\Z)|(?://|#)[^\n]*', re.DOTALL)
_OUTLINE = re.compile(r"\b(?:(?:model|module)[ \t*]+(\w+)|(end)\b|(\w+)[ \t]*\()")


def antimony_to_sbml(text: str) -> str:
    """The main model as flat SBML, in which a species with no initial value starts at 0."""
    text = re.sub(r"[^\S\n]", " ", re.sub(r"\r\n?", "\n", text))
    code = _PROSE.sub(_blanked, text)
    _check_words(text, code)
    _check_size(code)
    # Should our idea of a comment differ from the package's, it still never sees the keyword.
    return _starting_at_zero(_translate(_IMPORT.sub("import_", text)))


def _blanked(prose: re.Match[str]) -> str:
    if prose[0].startswith("/*") and not prose[0].endswith("*/"):
        raise ModelError(f"{_line(prose)}: the comment that /* opens is never closed")
    return " " + "\n" * prose[0].count("\n")


def _line(match: re.Match[str]) -> str:
    return f"line {len(match.string[: match.start() + 1].splitlines())}"


def _check_words(text: str, code: str) -> None:
    if found := _IMPORT.search(code):
        raise ModelError(
            f"{_line(found)}: import is not supported, since a model may not make mesokin read "
            "other files: paste the imported model in"
        )
    if found := re.search("\0", text) or re.search(r"[^\0-\x7f]", code):
        raise ModelError(f"{_line(found)}: Antimony cannot read {found[0]!r}: use plain ASCII")


def _check_size(code: str) -> None:
    for statement in re.finditer(r"(?:\.\.\.\s*|[^;\n])++", code):
        depths = itertools.accumulate(1 if c == "(" else -1 for c in statement[0] if c in "()")
        operators = len(re.findall(r"[-+*/^%!<>&|]", statement[0]))
        if operators > MAX_OPERATORS or max(depths, default=0) > MAX_BRACKETS:
            raise ModelError(
                f"{_line(statement)}: a statement may have up to {MAX_OPERATORS:,} operators, in "
                f"brackets up to {MAX_BRACKETS} deep"
            )
    if _expanded_size(code) > MAX_CHARACTERS:
        raise ModelError(
            f"with its submodels written out, the model has more than {MAX_CHARACTERS:,} "
            "characters, which is the limit for Antimony"
        )


def _expanded_size(code: str) -> int:
    """The length once each use of a model is replaced by its body, which can double each time."""
    sizes: dict[str, int] = {}
    total, name, start = len(code), "", 0
    for word in _OUTLINE.finditer(code):
        opened, closed, used = word.groups()
        if opened:
            name, start = opened, word.start() + total
        elif closed and name:
            sizes[name], name = word.end() + total - start, ""
        elif used and (total := total + sizes.get(used, 0)) > MAX_CHARACTERS:
            break
    return total


def _translate(text: str) -> str:
    """In a process of its own: the package's models and settings are global, and the user's."""
    package = importlib.util.find_spec("antimony")
    if package is None or package.origin is None:
        raise ModelError("reading Antimony needs its package: pip install antimony")
    script, folder = Path(__file__).with_name("antimony_script.py"), Path(package.origin).parents[1]
    # With -P, the script does not take this module for the package.
    command = [sys.executable, "-P", script, folder]
    done = subprocess.run(command, input=text.encode(errors="replace"), capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(cause or "the antimony package crashed on this model")
    main, models, sbml = json.loads(done.stdout.splitlines()[-1])
    if main == "__main" != models[-1] and not re.search(r"<(reaction|\w+Rule|event)\b", sbml):
        raise ModelError(
            f"the statements outside `model {models[-1]} ... end` form a model of their own, "
            "in which nothing happens: move them inside"
        )
    return sbml


def _starting_at_zero(sbml: str) -> str:
    """Antimony models often leave out the species that start at 0, as Tellurium allows."""
    return re.sub(r"<species (?![^>]* initial\w+=)", '<species initialConcentration="0" ', sbml)

"""Reading a model, a fit or a posterior from a file, by its suffix, or from a string."""

import os
from pathlib import Path
from typing import Any

from jaxtyping import ArrayLike

from mesokin.errors import ModelError, unknown_name
from mesokin.formats.antimony import antimony_to_sbml
from mesokin.formats.bionetgen import RULES_ONLY, read_net
from mesokin.formats.results.document import read_result
from mesokin.formats.sbml.export.annotation import read_annotated
from mesokin.network.limits import MAX_CHARACTERS, check_length
from mesokin.network.network import Network

SUFFIXES = {
    ".crn": "crn",
    ".xml": "sbml",
    ".sbml": "sbml",
    ".ant": "antimony",
    ".antimony": "antimony",
    ".net": "net",
    ".json": "json",
}


def load(path: str | os.PathLike[str], *, volume: ArrayLike | None = None) -> Any:
    """Read SBML (`.xml`, `.sbml`), Antimony (`.ant`), BioNetGen (`.net`) or the text form (`.crn`).

    Those give a `Network`. A `.json` file from `save` gives its `Fit` or `Posterior`.

    ```python
    net = mesokin.load("model.xml", volume=1000)
    ```

    Args:
        path: The file, in UTF-8.
        volume: The number of molecules per unit, in place of what the file gives or implies.

    Raises:
        ModelError: The file is malformed, or uses a construct that a network cannot represent.
    """
    path = Path(path)
    try:
        if path.suffix.lower() == ".bngl":
            raise ModelError(RULES_ONLY)
        if (format := SUFFIXES.get(path.suffix.lower())) is None:
            raise ModelError(f"unknown kind of file: the name must end in {', '.join(SUFFIXES)}")
        if format != "json" and (size := path.stat().st_size) > MAX_CHARACTERS:
            raise ModelError(f"it has {size:,} bytes, and the limit is {MAX_CHARACTERS:,}")
        return loads(path.read_text(encoding="utf-8-sig"), format, volume=volume)
    except FileNotFoundError:
        raise
    except OSError as error:
        cause = error.strerror or str(error)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not UTF-8 text: save the file as UTF-8"
    except ModelError as error:
        cause = " ".join(str(error).split())
    raise ModelError(f"{path}: {cause}")


def loads(text: str, format: str, *, volume: ArrayLike | None = None) -> Any:
    """Read from a string. `format` is `"antimony"`, `"sbml"`, `"net"`, `"crn"` or `"json"`.

    ```python
    net = mesokin.loads("S -> P; k * S; k = 0.1; S = 10", "antimony")
    ```
    """
    if format.lower() == "json":
        if volume is not None:
            raise ModelError(
                "volume= is for a model: a saved fit keeps the one that it was made with"
            )
        return read_result(text)
    check_length(text)
    if format.lower() not in _READERS:
        raise unknown_name(format, (*_READERS, "json"), "format")
    try:
        return _READERS[format.lower()](text, volume)
    except RecursionError:
        raise ModelError("the model's expressions or definitions are nested too deeply") from None


def _read_crn(text: str, volume: ArrayLike | None) -> Network:
    return Network.parse(text, volume=volume)


def _read_sbml(text: str, volume: ArrayLike | None) -> Network:
    if (net := read_annotated(text, volume)) is not None:
        return net
    # libsbml takes most of a second to import, which only its users should pay.
    from mesokin.formats.sbml.model import read_sbml

    return read_sbml(text, volume)


def _read_antimony(text: str, volume: ArrayLike | None) -> Network:
    return _read_sbml(antimony_to_sbml(text), volume)


_READERS = {"crn": _read_crn, "sbml": _read_sbml, "antimony": _read_antimony, "net": read_net}

"""Reading a model file, by its suffix."""

import os
from pathlib import Path

from jaxtyping import ArrayLike

from mesokin.errors import ModelError
from mesokin.formats.bionetgen import read_net
from mesokin.network.network import Network


def load(path: str | os.PathLike[str], *, volume: ArrayLike | None = None) -> Network:
    """Read a network from SBML (`.xml`, `.sbml`), BioNetGen (`.net`) or the text form (`.crn`).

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
        if (reader := _READERS.get(path.suffix.lower())) is None:
            raise ModelError(f"unknown kind of file: the name must end in {', '.join(_READERS)}")
        return reader(path.read_text(encoding="utf-8-sig"), volume)
    except FileNotFoundError:
        raise
    except OSError as error:
        cause = error.strerror or str(error)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not UTF-8 text: save the file as UTF-8"
    except RecursionError:
        cause = "its expressions or definitions are nested too deeply"
    except ModelError as error:
        cause = " ".join(str(error).split())
    raise ModelError(f"{path}: {cause}")


def _read_crn(text: str, volume: ArrayLike | None) -> Network:
    return Network.parse(text, volume=volume)


def _read_sbml(text: str, volume: ArrayLike | None) -> Network:
    # libsbml takes most of a second to import, which only its users should pay.
    from mesokin.formats.sbml.model import read_sbml

    return read_sbml(text, volume)


_READERS = {".crn": _read_crn, ".xml": _read_sbml, ".sbml": _read_sbml, ".net": read_net}

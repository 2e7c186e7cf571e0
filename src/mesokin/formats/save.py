"""Writing a model file, by its suffix."""

import os
import shutil
import tempfile
from pathlib import Path

from mesokin.errors import ModelError, unknown_name
from mesokin.formats.crn import write_text
from mesokin.formats.load import SUFFIXES
from mesokin.network.network import Network


def save(net: Network, path: str | os.PathLike[str]) -> None:
    """Write a network as SBML (`.xml`, `.sbml`) or in the text form (`.crn`).

    `load` reads either back as the same network. If writing fails, an existing file is untouched.

    Raises:
        ModelError: The network has something that no file can hold, such as a rate function.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError("save takes the network and then the path, as in save(net, 'model.xml')")
    _require_network(net)
    path = Path(path)
    if (form := SUFFIXES.get(path.suffix.lower())) not in _WRITERS:
        suffixes = ", ".join(suffix for suffix, form in SUFFIXES.items() if form in _WRITERS)
        raise ModelError(f"{path}: cannot write this kind of file: the name must end in {suffixes}")
    text, target = dumps(net, form), path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent.resolve(strict=True)) as folder:
        draft = Path(folder, target.name)
        draft.write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def dumps(net: Network, format: str) -> str:
    """What `save` would write, as a string. `format` is `"sbml"` or `"crn"`."""
    _require_network(net)
    if format.lower() not in _WRITERS:
        raise unknown_name(format, _WRITERS, "format to write")
    return _WRITERS[format.lower()](net)


def _require_network(net: object) -> None:
    if not isinstance(net, Network):
        raise ModelError(
            f"only a network can be saved, not a {type(net).__name__}: save a fit's network, "
            "fit.network, and write a result's table with .to_dataframe().to_csv(path)"
        )


def _write_sbml(net: Network) -> str:
    from mesokin.formats.sbml.export.model import write_sbml

    return write_sbml(net)


_WRITERS = {"crn": write_text, "sbml": _write_sbml}

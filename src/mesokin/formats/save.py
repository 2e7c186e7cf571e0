"""Writing a model, a fit or a posterior to a file, by its suffix."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mesokin.errors import ModelError, unknown_name
from mesokin.formats.crn import write_text
from mesokin.formats.load import SUFFIXES
from mesokin.formats.results.document import write_result
from mesokin.inference.posterior import Posterior
from mesokin.inference.result import Fit
from mesokin.network.network import Network


def save(net: Network | Fit | Posterior, path: str | os.PathLike[str]) -> None:
    """Write a network as SBML (`.xml`, `.sbml`) or text (`.crn`), or a fit or posterior as `.json`.

    `load` reads each back as it was. If writing fails, an existing file is untouched.

    Raises:
        ModelError: It has something that no file can hold, such as a rate function.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError("save takes the network and then the path, as in save(net, 'model.xml')")
    path, writers = Path(path), _writers(net)
    if (form := SUFFIXES.get(path.suffix.lower())) not in writers:
        suffixes = ", ".join(suffix for suffix, form in SUFFIXES.items() if form in writers)
        raise ModelError(f"{path}: cannot write this kind of file: the name must end in {suffixes}")
    text, target = dumps(net, form), path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent.resolve(strict=True)) as folder:
        draft = Path(folder, target.name)
        draft.write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def dumps(net: Network | Fit | Posterior, format: str) -> str:
    """What `save` would write, as a string. `format` is `"sbml"`, `"crn"` or `"json"`."""
    if format.lower() not in (writers := _writers(net)):
        raise unknown_name(format, writers, "format to write")
    return writers[format.lower()](net)


def _writers(saved: object) -> dict[str, Callable[[Any], str]]:
    if isinstance(saved, Network):
        return {"crn": write_text, "sbml": _write_sbml}
    if isinstance(saved, Fit | Posterior):
        return {"json": write_result}
    raise ModelError(
        f"only a network, a fit or a posterior can be saved, not a {type(saved).__name__}: write "
        "a result's table with .to_dataframe().to_csv(path)"
    )


def _write_sbml(net: Network) -> str:
    from mesokin.formats.sbml.export.model import write_sbml

    return write_sbml(net)

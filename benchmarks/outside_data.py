"""Other people's models, which are not part of the project."""

import os
from pathlib import Path


class MissingData(Exception):
    """A model that a benchmark has to skip."""


def data_file(relative: str) -> Path:
    if "MESOKIN_DATA" not in os.environ:
        raise MissingData(f"it needs $MESOKIN_DATA/{relative}, and MESOKIN_DATA is not set")
    path = Path(os.environ["MESOKIN_DATA"], relative).resolve()
    if not path.is_file():
        raise MissingData(f"$MESOKIN_DATA/{relative} does not exist")
    return path

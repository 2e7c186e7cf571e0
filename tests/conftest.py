import os
from pathlib import Path

import matplotlib
import pytest

matplotlib.use("agg")


@pytest.fixture(scope="session")
def data_dir():
    """Other people's models and test suites, which are not part of the project."""
    if "MESOKIN_DATA" not in os.environ:
        pytest.skip("MESOKIN_DATA is not set: docs/development.md says where the data is published")
    return Path(os.environ["MESOKIN_DATA"])

"""What the notebooks share: the look of figures, the size of ensembles, and the measurements."""

import os
import warnings
from pathlib import Path

import jax
import matplotlib.pyplot as plt

# Ensembles are this many times larger where there is an accelerator.
SCALE = 1 if jax.default_backend() == "cpu" else 32

# NumPyro warns on import where Jupyter's widgets are not installed, though it does without them.
warnings.filterwarnings("ignore", "IProgress not found")

plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})


def panels(count: int, **options) -> tuple:
    """A figure with a row of axes."""
    size = (count * (4.8 if count <= 2 else 3.5), 3.3)
    return plt.subplots(1, count, figsize=size, layout="constrained", **options)


def measurements(name: str, published: str) -> Path | None:
    """This file in the folder `MESOKIN_DATA`, or None with a note on where to get it."""
    path = Path(os.environ.get("MESOKIN_DATA", "data"), name)
    if path.is_file():
        return path
    print(f"SIMULATED DATA are used below, since $MESOKIN_DATA/{name} was not found.")
    print(f"The measurements are published at {published}.")
    return None

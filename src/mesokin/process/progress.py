"""The progress bar of all long work."""

import warnings
from typing import Any

QUIET_SECONDS = 2.0


def progress_bar(task: str, **options: Any) -> Any:
    """A tqdm bar that appears only when the work is long, and goes away when it is done."""
    # In a notebook without ipywidgets the import warns, and then gives a bar of text that works.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm

    usual = {"delay": QUIET_SECONDS, "leave": False, "mininterval": 0.5}
    return tqdm(desc=task, **(usual | options))

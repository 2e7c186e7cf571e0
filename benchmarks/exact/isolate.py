"""Run a generator in a process of its own, on chosen cores and with a time limit."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

# Thread pools take their size from the affinity at import, so it is set before any import.
_START = (
    "import os; os.sched_setaffinity(0, {cores}); "
    "from exact.isolate import serve; serve({folder!r})"
)


def isolated(
    generator: Callable[..., Iterable[Any]], args: Sequence[Any], cores: Sequence[int], limit: float
) -> tuple[list[Any], str | None]:
    """What `generator(*args)` yielded within `limit` seconds, and why it ended early if it did."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((generator, args)))
        (folder / "results").touch()
        problem = _run(folder, cores, limit)
        return list(_unpickle_all(folder / "results")), problem


def serve(folder: str) -> None:
    """The child's side. Results are written one by one, so that they outlast the time limit."""
    generator, args = pickle.loads(Path(folder, "job").read_bytes())
    with Path(folder, "results").open("wb", buffering=0) as results:
        for result in generator(*args):
            results.write(pickle.dumps(result))


def _run(folder: Path, cores: Sequence[int], limit: float) -> str | None:
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", _START.format(cores=list(cores), folder=str(folder))],
            cwd=Path(__file__).resolve().parents[1],
            env={**os.environ, "TMPDIR": str(folder)},  # a stopped tool cannot tidy up
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return f"stopped after {limit:g} s"
    finally:
        # The whole group, since some tools start compilers and programs of their own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    last_words = "".join((folder / "log").read_text(errors="replace").splitlines()[-1:])
    return f"failed with exit status {status}: {last_words[:200]}" if status else None


def _unpickle_all(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)

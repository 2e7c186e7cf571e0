"""The folder in which compiled code outlives its process.

Whoever can write there can run code as the user, so only a private folder is used. Each kind of
processor has its own, since the hosts of a cluster share a home.
"""

import contextlib
import hashlib
import os
import platform
import tempfile
import time
import warnings
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from mesokin.errors import MesokinWarning

_MOST_BYTES, _MOST_DAYS = 1_000_000_000, 30
_PROCESSORS = Path("/proc/cpuinfo")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

folder: Path | None = None


def turn_on() -> None:
    """Use the folder that `MESOKIN_CACHE` names or the usual one, unless the user chose not to."""
    global folder
    named, options = os.environ.get("MESOKIN_CACHE"), jax.config.values
    has_own = options["jax_compilation_cache_dir"] is not None
    if (named or "").lower() == "off" or not options["jax_enable_compilation_cache"]:
        return
    if has_own and not named:
        return
    try:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mesokin")
        folder = _private(Path(named or usual).expanduser().absolute() / _name())
    except (OSError, RuntimeError) as error:
        if named:
            warnings.warn(f"MESOKIN_CACHE is not used: {error}", MesokinWarning, stacklevel=2)
        return
    tidy()
    if not has_own:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        # JAX compiles anew if an entry is damaged or the disk is full, so nothing needs doing.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _name() -> str:
    first = _PROCESSORS.read_text().partition("\n\n")[0] if _PROCESSORS.exists() else ""
    kind = [x for x in first.splitlines() if x.startswith(("model", "flags", "Features", "CPU p"))]
    owner = os.getuid() if os.name == "posix" else None
    identity = repr((owner, platform.machine(), kind or platform.processor()))
    return f"compiled-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _private(path: Path) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if os.name == "posix" and (found.st_uid != os.getuid() or found.st_mode & 0o077):
        raise PermissionError(f"{path} is open to other users")
    return path


def tidy() -> None:
    """Delete the entries that are old, and the oldest of those that do not fit."""
    entries = []
    for path in folder.glob("*") if folder else ():
        # Another process may be tidying too.
        with contextlib.suppress(OSError):
            found = path.stat()
            entries.append((found.st_mtime, found.st_size, path))
    total, oldest = 0, time.time() - _MOST_DAYS * 86_400
    for written, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MOST_BYTES or written < oldest:
            with contextlib.suppress(OSError):
                path.unlink()


def read(name: str) -> bytes | None:
    """An entry, if it is there and whole."""
    assert folder is not None
    try:
        stored = (folder / name).read_bytes()
        os.utime(folder / name)
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(name, content) else None


def write(name: str, content: bytes) -> None:
    """Keep an entry, if there is room. Other processes see all of it or none."""
    assert folder is not None
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_checksum(name, content) + content)
        os.replace(file.name, folder / name)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()

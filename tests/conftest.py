import gc
import os
import shutil
import tempfile
from pathlib import Path

import jax
import matplotlib
import pytest

from mesokin.numerics import compiled
from mesokin.simulation.ensemble import run

matplotlib.use("agg")
_CACHE = "JAX_COMPILATION_CACHE_DIR"


def pytest_configure(config):
    """Nearly all of the tests' time is tracing and compiling, so both are made cheaper."""
    gc.set_threshold(100_000, 20, 100)
    # Workers and subprocesses inherit the folder, which lasts for one run.
    if _CACHE not in os.environ:
        os.environ[_CACHE] = folder = tempfile.mkdtemp(prefix="mesokin-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    jax.config.update("jax_compilation_cache_dir", os.environ[_CACHE])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # XLA's older code generator compiles a quarter sooner. The quick tests keep the default, and
    # so does the loop of a simulation, which would run four times slower.
    if config.option.markexpr.startswith("slow") and jax.__version_info__ < (0, 11):
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
        run._CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = True


@pytest.fixture(scope="session")
def data_dir():
    """Other people's models and test suites, which are not part of the project."""
    if "MESOKIN_DATA" not in os.environ:
        pytest.skip("MESOKIN_DATA is not set: docs/development.md says where the data is published")
    return Path(os.environ["MESOKIN_DATA"])


@pytest.fixture(autouse=True)
def release_between_tests(monkeypatch):
    """A release within a test would spoil its count of compilations."""
    monkeypatch.setattr(compiled, "_MOST_NEW_MAPPINGS", 30_000)
    monkeypatch.setattr(compiled, "_MOST_TRACES", 10**9)
    yield
    if compiled.count_mappings() > 18_000:
        jax.clear_caches()
        compiled.release()

import atexit
import gc
import inspect
import os
import shutil
import tempfile
from pathlib import Path

# Importing turns the cache on. Workers and subprocesses inherit this one, which lasts for one run.
if "MESOKIN_CACHE" not in os.environ:
    os.environ["MESOKIN_CACHE"] = tempfile.mkdtemp(prefix="mesokin-tests-")
    atexit.register(shutil.rmtree, os.environ["MESOKIN_CACHE"], ignore_errors=True)

import jax
import matplotlib
import pytest

from mesokin.numerics import cache, compiled
from mesokin.simulation.ensemble import run

matplotlib.use("agg")


def pytest_configure(config):
    """Nearly all of the tests' time is tracing and compiling, so both are made cheaper."""
    gc.set_threshold(100_000, 20, 100)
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
def no_stored_programs_of_patched_code(request, monkeypatch):
    """A program is stored under the name of the source files, which a patch does not change."""
    if "monkeypatch" in inspect.signature(request.function).parameters:
        monkeypatch.setattr(cache, "folder", None)


@pytest.fixture
def compilations():
    """A list that gains the name of each program that is compiled or loaded from now on."""
    names = []

    def listen(event, _, fun_name=None, **__):
        if "backend_compile" in event:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def release_between_tests(monkeypatch):
    """A release within a test would spoil its count of compilations."""
    monkeypatch.setattr(compiled, "_MOST_NEW_MAPPINGS", 30_000)
    monkeypatch.setattr(compiled, "_MOST_TRACES", 10**9)
    yield
    if compiled.count_mappings() > 18_000:
        jax.clear_caches()
        compiled.release()

"""The backend, the cores and the memory that the library takes."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import KEY

import mesokin as mk
from mesokin.process import devices
from mesokin.process.devices import available_threads

IMPORT_ALL = """
import importlib, pkgutil, jax, mesokin
for module in pkgutil.walk_packages(mesokin.__path__, "mesokin."):
    importlib.import_module(module.name)
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""


@pytest.mark.slow
def test_importing_starts_no_backend():
    subprocess.run([sys.executable, "-c", IMPORT_ALL], check=True, timeout=300)


def test_workers_follow_the_quota_unless_they_are_set(monkeypatch):
    monkeypatch.delenv("MESOKIN_WORKERS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # which joblib treats as it does a quota
    assert available_threads() == 1
    monkeypatch.setenv("MESOKIN_WORKERS", "3")
    assert available_threads() == 3
    monkeypatch.setenv("MESOKIN_WORKERS", "0")
    with pytest.raises(mk.ModelError, match="MESOKIN_WORKERS must be"):
        available_threads()


VERSION_2 = {
    "cgroup": "0::/job/step",
    "job/memory.max": "100000000",
    "job/memory.current": "90000000",
    "job/memory.stat": "anon 50000000\ninactive_file 40000000",
    "job/step/memory.max": "max",
}
# In a container the process's own group is mounted as the root.
VERSION_1 = {
    "cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
    "memory/memory.limit_in_bytes": "100000000",
    "memory/memory.usage_in_bytes": "90000000",
    "memory/memory.stat": "total_inactive_file 40000000",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_an_output_must_fit_the_limit_of_a_control_group(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(devices, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(devices, "_GROUPS", tmp_path)
    with pytest.raises(mk.ModelError, match=r"need 0\.16 GB, and 0\.05 GB is free"):
        mk.simulate(mk.models.two_stage(), np.arange(1000), key=KEY, n=10_000)

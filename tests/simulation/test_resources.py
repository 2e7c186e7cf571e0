"""The backend, the cores, the memory and the compilations that the library takes."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import KEY, parse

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


@pytest.fixture
def compilations():
    """The names of the programs that JAX compiles, or finds in its cache."""
    names = []

    def note(event, _, fun_name="", **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


SMALL = parse("0 -> X, k; X -> Y, 1; Y -> 0, 1; k = 7; total := X + Y")
LARGE = parse("\n".join(f"X{i} -> X{i + 1}, 1" for i in range(130)), initial={"X0": 9})
CALLS = {
    "paths and a formula": lambda n: {"net": SMALL},
    "streamed": lambda n: {"net": SMALL, "keep": mk.Streamed(histograms={"X": [0, 2, 9]})},
    "varied": lambda n: {"net": SMALL, "vary": {"k": np.linspace(1, 2, n)}},
    "large": lambda n: {"net": LARGE},
}


@pytest.mark.parametrize("name", CALLS)
def test_other_numbers_of_runs_and_of_times_compile_nothing(name, compilations, monkeypatch):
    monkeypatch.setenv("MESOKIN_WORKERS", "2")
    first, *others = [(10, 3), (11, 4), (300, 101), (9000, 1), (40, 500), (1, 2)]
    # A handful of runs of a small network have a program of their own.
    others = others if name == "large" else others[:-1]
    mk.simulate(ts=np.linspace(0.5, 1, first[1]), key=KEY, n=first[0], **CALLS[name](first[0]))
    compilations.clear()
    for n, times in others:
        runs = mk.simulate(ts=np.linspace(0.5, 1, times), key=KEY, n=n, **CALLS[name](n))
        assert (runs.n, len(runs.ts)) == (n, times)
    assert not compilations
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations


def test_a_later_simulation_leaves_an_earlier_result_as_it_was():
    net, ts = parse("0 -> X, k; k = 5; when X >= 3: k = X / 10"), [1.0, 2.0]
    earlier = mk.simulate(net, ts, key=KEY, n=50)
    copies = jax.tree.map(np.array, earlier)
    mk.simulate(net.set(k=50), ts, key=KEY, n=50)
    jax.tree.map(np.testing.assert_array_equal, earlier, copies)

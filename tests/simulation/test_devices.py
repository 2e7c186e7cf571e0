import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import KEY

import mesokin as mk

SIMULATE = """
import numpy as np, mesokin as mk
net = mk.Network.parse("0 <-> X, k, 1; k = 5; when t >= 1: X = 0")
options = dict(key=jax.random.key(0), n=101, vary={"k": np.arange(101.0)})
runs = mk.simulate(net, [0.5, 2.0], **options)
summary = mk.simulate(net, [0.5, 2.0], keep=mk.Streamed(), **options)
found = np.append(runs["X"], summary.variance["X"])
"""


def launch(setup, path):
    save = f"np.save({str(path)!r}, np.append(found, jax.device_count()))"
    code = "\n".join(["import jax", setup, SIMULATE, save])
    # A proxy must not come between two processes on this machine.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return subprocess.Popen(
        [sys.executable, "-c", code], env={**environment, "JAX_PLATFORMS": "cpu"}
    )


def assert_same_runs(children, paths, devices):
    here = {"jax": jax}
    try:
        exec(SIMULATE, here)
        assert [child.wait(600) for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()
    for path in paths:
        np.testing.assert_allclose(np.load(path), [*here["found"], devices], rtol=1e-13)


@pytest.mark.slow
def test_several_devices_give_the_same_runs(tmp_path):
    path = tmp_path / "runs.npy"
    assert_same_runs([launch('jax.config.update("jax_num_cpu_devices", 3)', path)], [path], 3)


@pytest.mark.slow
def test_two_processes_give_the_same_runs(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    setup = (
        'jax.config.update("jax_num_cpu_devices", 2)\n'
        f"jax.distributed.initialize({address!r}, 2, {{}}, coordinator_bind_address={address!r}, "
        'cluster_detection_method="deactivate")'
    )
    paths = [tmp_path / f"{i}.npy" for i in range(2)]
    assert_same_runs([launch(setup.format(i), path) for i, path in enumerate(paths)], paths, 4)


def test_the_block_shape_of_a_gpu_gives_the_same_runs(monkeypatch):
    net, ts = mk.models.futile_cycle(), np.linspace(0, 20, 30)
    here = mk.simulate(net, ts, key=KEY, n=1000)
    monkeypatch.setattr("mesokin.simulation.ensemble.chunking.platform", lambda: "gpu")
    np.testing.assert_array_equal(mk.simulate(net, ts, key=KEY, n=1000).values, here.values)


COMPUTATIONS = {
    "simulation": lambda net: mk.simulate(net, [1.0], key=KEY, n=1000).fano["P"][0],
    "sparse simulation": lambda net: mk.simulate(
        net, [1.0], key=KEY, n=1000, method=mk.Exact(sparse=True)
    ).mean["P"][0],
    "rate equations": lambda net: mk.ode(net, [1.0])["P"][0],
    "LNA along time": lambda net: mk.lna(net, [1.0]).variance["P"][0],
    "ssLNA": lambda net: mk.sslna(net, fast=["M"]).fano["P"],
    "ssLNA spectrum": lambda net: mk.sslna(net, fast=["M"]).spectrum(1.0)["P"],
    "large Lyapunov solve": lambda net: mk.solve_lyapunov(-net["k0"] * np.eye(40), np.eye(40))[
        0, 0
    ],
}


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_values_and_gradients_lower_for_cuda(name, monkeypatch):
    monkeypatch.setattr("mesokin.simulation.ensemble.chunking.platform", lambda: "gpu")
    f = COMPUTATIONS[name]
    both = jax.jit(lambda net: (f(net), jax.grad(f)(net)))
    text = both.trace(mk.models.two_stage()).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert "lapack" not in text
    assert "callback" not in text

import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.numerics import cache, compiled

# It needs LAPACK, which a process that only loads programs has not linked.
SCRIPT = """
import json, sys, jax, mesokin as mk

events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
jax.monitoring.register_event_duration_secs_listener(lambda *_, **about: events.append(str(about)))
chain = "; ".join(f"X{i} -> X{i + 1}, 2" for i in range(25))
net = mk.Network.parse(f"0 -> X0, {sys.argv[1]}; {chain}; X25 -> 0, 2", {sys.argv[1]: 6.0})
events.clear()
level = mk.steady_state(net).values.array[-1]
counts = [sum(kind in name for name in events) for kind in ("cache_misses", "_searched")]
print(json.dumps([float(level), *counts]))
"""


def start(folder, name="k", script=SCRIPT, **settings):
    inherited = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    settings = inherited | {"MESOKIN_CACHE": str(folder), "PYTHONHASHSEED": "random"} | settings
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, name]
    return subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True)


def finish(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(output)


@pytest.mark.slow
def test_later_processes_compile_nothing_and_mend_what_is_damaged(tmp_path):
    together = [start(tmp_path), start(tmp_path)]
    for level, _, traces in map(finish, together):
        assert level == pytest.approx(3)
        assert traces
    assert finish(start(tmp_path)) == [pytest.approx(3), 0, 0]
    for _ in range(2):
        assert finish(start(tmp_path, "renamed"))[:2] == [pytest.approx(3), 0]

    for number, path in enumerate(sorted(tmp_path.glob("compiled-*/*"))):
        content = path.read_bytes()
        path.write_bytes(content[:-9] if number % 2 else content[:99] + b"damage" + content[105:])
    assert finish(start(tmp_path))[0] == pytest.approx(3)
    assert finish(start(tmp_path))[2] == 0


@pytest.mark.slow
def test_the_users_choices_stand(tmp_path):
    script = "import jax, json, mesokin; print(json.dumps(jax.config.jax_compilation_cache_dir))"
    home = {"XDG_CACHE_HOME": str(tmp_path)}
    assert finish(start("off", script=script, **home)) is None
    assert finish(start("", script=script, JAX_COMPILATION_CACHE_DIR="own", **home)) == "own"
    assert not list(tmp_path.iterdir())
    assert finish(start("", script=script, **home)).startswith(str(tmp_path / "mesokin"))


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("MESOKIN_CACHE", str(tmp_path))
    cache.turn_on()
    assert cache.folder.stat().st_mode & 0o777 == 0o700
    cache.folder.chmod(0o777)
    cache.folder = None
    with pytest.warns(mk.MesokinWarning, match="open to other users"):
        cache.turn_on()
    assert cache.folder is None


def test_the_oldest_entries_go_and_the_users_files_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("MESOKIN_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    (tmp_path / "thesis").write_bytes(bytes(9000))
    cache.turn_on()
    for age in range(4):
        cache.write(f"entry {age}", bytes(1000))
        os.utime(cache.folder / f"entry {age}", (time.time() - 60 * age,) * 2)
    assert cache.read("entry 3") == bytes(1000)
    cache.tidy()
    assert sorted(path.name for path in cache.folder.iterdir()) == ["entry 0", "entry 3"]
    assert (tmp_path / "thesis").exists()


def test_a_loaded_program_serves_as_a_compiled_one(tmp_path, monkeypatch, compilations):
    monkeypatch.setattr(cache, "folder", tmp_path)
    net = parse("0 => Stored, 0.125 * k; Stored -> 0, 0.25; k = 5")
    first = mk.lna(net)
    compiled.release()
    compilations.clear()
    again = mk.lna(net)
    assert not compilations
    assert jax.tree.structure(again) == jax.tree.structure(first)
    assert jax.grad(lambda k: mk.lna(net.set(k=k)).variance["Stored"])(5.0) == pytest.approx(0.5)


def test_a_users_function_is_never_stored_under_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", tmp_path)
    for rate in (2.0, 3.0):
        code = {"__name__": "__main__"}
        exec(f"def law(values): return {rate}", code)
        net = mk.Network([mk.Reaction({}, {"X": 1}, law=code["law"])])
        np.testing.assert_allclose(mk.ode(net, [1.0])["X"], rate)
    assert not list(tmp_path.iterdir())

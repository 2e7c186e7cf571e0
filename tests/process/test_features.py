"""No noise method may ignore what only the rate equations can follow."""

import jax
import pytest
from helpers import parse

import mesokin as mk

BASE = "0 -> M, 5; M -> 0, 1; M => M + P, 2 * M; P => 0, P; "
OBSTACLES = {
    "a rate rule changes V": "V' = 1 - V",
    "the compartment V of P changes size": "V := 1 + t; unit P: relative_volume = V",
    "the stoichiometry of P in burst is computed": "burst: 0 => (b) P, M; b = 2",
    "is a net rate": "M => P, M - P, net",
    "has a delay": "when t >= 1, delay = 1: M = 0",
    "has a computed priority": "when t >= 1, priority = M: M = 0",
    "equal priorities": "when t >= 1, priority = 1: M = 0; when t >= 1, priority = 1: M = 9",
    "the volume is not known": "volume = ?",
}
TS, KEY = [1.0, 2.0], jax.random.key(0)


def filtered(net, method):
    seen = mk.Observation({"y": "P"}, sd={"y": 1.0})
    return mk.run_filter(net, seen, mk.Data(TS, {"y": [1.0, 2.0]}), method=method, key=KEY)


METHODS = {
    "lna": lambda net: mk.lna(net),
    "lna in time": lambda net: mk.lna(net, TS),
    "sslna": lambda net: mk.sslna(net, TS, fast=["M"]),
    "hlna": lambda net: mk.hlna(net, TS, fast=["M"]),
    "simulate": lambda net: mk.simulate(net, TS, key=KEY, n=2),
    "leap": lambda net: mk.simulate(net, TS, key=KEY, n=2, method=mk.TauLeap()),
    "langevin": lambda net: mk.simulate(net, TS, key=KEY, n=2, method=mk.Langevin()),
    "trajectory": lambda net: mk.trajectory(net, t_max=1.0, key=KEY),
    "first passage": lambda net: mk.first_passage(net, "P > 9", t_max=1.0, key=KEY, n=2),
    "master equation": lambda net: mk.master_equation(net, TS),
    "rare event": lambda net: mk.rare_event(net, "M > 90", t_max=1.0, key=KEY),
    "exact rare event": lambda net: mk.rare_event(
        net, "M > 90", t_max=1.0, key=KEY, method=mk.MasterEquation()
    ),
    "ekf": lambda net: filtered(net, mk.EKF()),
    "rbpf": lambda net: filtered(net, mk.RBPF(particles=4)),
}


@pytest.mark.parametrize("method", METHODS)
def test_noise_methods_refuse_by_name(method):
    for message, lines in OBSTACLES.items():
        # The filters take no event of any kind.
        with pytest.raises(mk.ModelError, match=f"{message}|filters cannot follow the event"):
            METHODS[method](parse(BASE + lines))


def test_a_volume_ends_its_refusal_and_nothing_else_does():
    net = parse(BASE + "volume = ?")
    assert net.set(M="2 * k1").structure.uncounted
    assert not net.set(volume=10).structure.uncounted

"""Other people's exact simulators, behind one interface.

Each module has `SETTINGS`, the configurations worth trying, with the one that copes best with
large networks first. Nothing here imports mesokin, so its float64 switch cannot slow a peer.
"""

import importlib
from typing import NamedTuple

from peers.interface import Setting


class Peer(NamedTuple):
    """A simulator's name in tables, and the distribution that holds its engine."""

    title: str
    distribution: str


PEERS = {
    "rebop": Peer("rebop", "rebop"),
    "bngsim": Peer("bngsim", "bngsim"),
    "copasi": Peer("COPASI", "python-copasi"),
    "roadrunner": Peer("libroadrunner", "libroadrunner"),
    "gillespy2": Peer("GillesPy2 C++", "gillespy2"),
    "stochastix": Peer("stochastix", "stochastix"),
}


def settings_of(name: str) -> list[Setting]:
    """Import one peer, and no other."""
    return importlib.import_module(f"peers.{name}").SETTINGS

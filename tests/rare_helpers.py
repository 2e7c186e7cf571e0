"""The rare events whose probabilities are known."""

import json
from pathlib import Path

from helpers import parse

import mesokin as mk

CASES = {
    case["name"]: case
    for case in json.loads((Path(__file__).parent / "reference/rare-events.json").read_text())
}


def network(name):
    case = CASES[name]
    return parse("\n".join(case["reactions"]), case["parameters"], case["initial"])


def solve(name, net=None, **options):
    case, net = CASES[name], network(name) if net is None else net
    return mk.rare_event(net, case["event"], t_max=case["t_max"], **options)

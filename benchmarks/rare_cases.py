"""Rare events whose probabilities are known."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import mesokin as mk

REFERENCE = Path(__file__).parents[1] / "tests" / "reference" / "rare-events.json"


class Case(NamedTuple):
    """An event, and its probability unless the master equation is to give it."""

    net: mk.Network
    event: str
    t_max: float
    probability: float | None = None

    def solve(self, **options) -> mk.RareEvent:
        return mk.rare_event(self.net, self.event, t_max=self.t_max, **options)

    def truth(self) -> float:
        return self.probability or float(self.solve(method=mk.MasterEquation()).probability)


def reference() -> dict[str, Case]:
    """The cases of the reference file."""
    return {
        case["name"]: Case(
            mk.Network.parse("\n".join(case["reactions"]), case["parameters"], case["initial"]),
            case["event"],
            case["t_max"],
            case["probability"],
        )
        for case in json.loads(REFERENCE.read_text())
    }


def _deep_switch(steps: int, rate: float) -> Case:
    chain = "; ".join(f"G{i} -> G{i + 1}, s" for i in range(steps))
    text = f"0 -> X, 10; X -> 0, 1; {chain}; G{steps} -> G{steps} + X, 30; X = 10; G0 = 1"
    return Case(mk.Network.parse(text, {"s": rate}), "X >= 42", 10.0)


def hard() -> dict[str, Case]:
    """Cases built to break the method, which it was then developed on."""
    parse = mk.Network.parse
    dimers = parse("0 -> M, 10; M -> 0, 1; 2 M <-> D, 0.05, 1; D -> 0, 0.2; M = 9; D = 3")
    closed = parse("2 M <-> D, 0.002, 1; M = 100")
    two = parse("0 -> A, 10; A -> 0, 1; 0 -> B, 4; B -> 0, 0.5; A = 10; B = 8")
    counter = "0 -> G, 0.02; 0 => X, 10 + piecewise(30, G >= 7, 0); X -> 0, 1; X = 10"
    chains = "; ".join(f"{g}{i} -> {g}{i + 1}, 0.03" for g in "GH" for i in range(4))
    joined = f"0 -> X, 10; X -> 0, 1; {chains}; G4 + H4 -> G4 + H4 + X, 30; X = 10; G0 = 1; H0 = 1"
    gate = "0 -> G, 0.4; G -> 0, 0.1; 0 => X, 10 + piecewise(40, G >= 19, 0); X -> 0, 1; G = 4"
    return {
        "dimers": Case(dimers, "D >= 27", 10.0),
        "dimers_total": Case(dimers, "M + 2 * D >= 67", 10.0),
        "dimers_monomer": Case(dimers, "M >= 42", 10.0),
        "dimers_closed": Case(closed, "D >= 36", 5.0),
        "switch_8_steps": _deep_switch(8, 0.04),
        "switch_12_steps": _deep_switch(12, 0.12),
        "counter_7_steps": Case(parse(counter), "X >= 45", 10.0),
        "two_chains": Case(parse(joined), "X >= 42", 10.0),
        "noisy_gate": Case(parse(gate), "X >= 45", 10.0),
        "both": Case(two, "A <= 0 and B > 18", 5.0),
        "either": Case(two, "A >= 36 or B >= 31", 5.0),
        "product": Case(two, "A * B >= 550", 5.0),
    }


def far() -> dict[str, Case]:
    """Thresholds hundreds to thousands of counts away. The method was developed on these too."""
    parse, poisson, made = mk.Network.parse, stats.poisson.sf, 2000 * (2 + np.expm1(-4) / 2)
    epidemic = parse("S + I -> 2 I, 0.003; I -> 0, 1; S = 1000; I = 20")
    grown = stats.nbinom.sf(2994, 5, np.exp(-4.5))
    return {
        "births": Case(parse("0 -> X, 2000"), "X >= 3000", 1.0, poisson(2999, 2000)),
        "conversion": Case(parse("0 -> A, 2000; A -> B, 2"), "B >= 3300", 2.0, poisson(3299, made)),
        "growth": Case(parse("X -> 2 X, 1; X = 5"), "X >= 3000", 4.5, grown),
        "extinction": Case(parse("X -> 0, 1; X = 3000"), "X <= 0", 5.0, (1 - np.exp(-5)) ** 3000),
        "epidemic_peak": Case(epidemic, "I >= 430", 20.0),
    }


def fresh() -> dict[str, Case]:
    """Cases on which the method was not developed."""
    parse = mk.Network.parse
    return {
        "telegraph": Case(
            parse("Off <-> On, 0.3, 1.2; On -> On + M, 25; M -> 0, 1; Off = 1; M = 5"),
            "M >= 55",
            15.0,
        ),
        "enzyme": Case(
            parse("0 -> S, 4; S + E <-> C, 0.2, 1; C -> E + P, 1; E = 8; S = 8"), "S >= 55", 20.0
        ),
        "predator_prey": Case(
            parse("X -> 2 X, 1; X + Y -> 2 Y, 0.02; Y -> 0, 1; X = 50; Y = 50"), "Y <= 5", 2.0
        ),
        "seir": Case(
            parse("S + I -> E + I, 0.012; E -> I, 1; I -> R, 1; S = 70; I = 2"), "I >= 28", 10.0
        ),
        "repression": Case(
            parse(
                "0 => M, 6 / (1 + (P / 30)^2); M -> 0, 1; M -> M + P, 3; P -> 0, 0.3; M = 3; P = 30"
            ),
            "P >= 110",
            12.0,
        ),
    }

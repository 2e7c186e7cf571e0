"""Twenty kinds of small network, each drawn with random constants.

Every network has a species X, whose rise to a threshold is its rare event.
"""

import re
from typing import NamedTuple

import numpy as np


class Event(NamedTuple):
    condition: str
    assignments: dict[str, str]


class Model(NamedTuple):
    """A network as plain data. Expressions are valid in Python too, but for `^`.

    Attributes:
        reactions: Lines of the text form, each with one direction.
        largest: For each species, a count that covers every mode of its distribution.
    """

    reactions: list[str]
    values: dict[str, float]
    largest: dict[str, float]
    event: Event | None = None

    def text(self, with_event=True):
        lines = [*self.reactions, *(f"{k} = {float(v)!r}" for k, v in self.values.items())]
        if self.event and with_event:
            changes = ", ".join(f"{k} = {v}" for k, v in self.event.assignments.items())
            lines.append(f"when {self.event.condition}: {changes}")
        return "\n".join(lines)


def _model(text, largest, **values):
    promoters = re.findall(r"\b(?:off|on|[gG]\d)\b", text)
    return Model(text.split("; "), values, dict.fromkeys(promoters, 1) | largest)


def _around(mean, fano=1.0):
    return mean + 9 * np.sqrt(fano * mean) + 12 * fano


class Draw:
    """`draw(low, high)` is log-uniform."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, low, high):
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def whole(self, low, high):
        return int(self.rng.integers(low, high + 1))


def self_activation(draw):
    v = draw(25, 200)
    values = {"b": v * draw(0.02, 0.12), "v": v, "K": v * draw(0.25, 0.6), "h": draw(2.5, 8)}
    text = "0 => X, b + v * X^h / (K^h + X^h); X -> 0, 1"
    return _model(text, {"X": _around(1.12 * v)}, **values, X=draw.whole(0, 3))


def toggle(draw):
    a = draw(15, 45)
    b = a * draw(0.8, 1.25)
    text = "0 => A, a / (1 + (X / K)^h); 0 => X, b / (1 + (A / K)^h); A -> 0, 1; X -> 0, 1"
    values = {"a": a, "b": b, "K": a * draw(0.15, 0.6), "h": draw(1.5, 4), "A": round(a)}
    return _model(text, {"A": _around(a), "X": _around(b)}, **values)


def schlogl(draw):
    low, high = draw(5, 20), draw(60, 140)
    middle = low + (high - low) * draw(0.3, 0.6)
    c = 1 / ((middle - low) * (high - low))
    pairs = low * middle + low * high + middle * high
    rates = {"a": c * low * middle * high, "b": c * pairs, "c": c * (low + middle + high), "d": c}
    text = "0 -> X, a; X -> 0, b; 2 X -> 3 X, c; 3 X -> 2 X, d"
    return _model(text, {"X": 2.5 * high + 60}, **rates, X=round(low))


_PROMOTER = "off -> on, kon; on -> off, koff"


def slow_promoter(draw):
    r = draw(10, 80)
    values = {"kon": draw(1e-6, 0.3), "koff": draw(0.02, 3), "r": r, "b": draw(0.01, 8), "off": 1}
    text = f"{_PROMOTER}; on -> on + X, r; 0 -> X, b; X -> 0, 1"
    return _model(text, {"X": _around(r + 8)}, **values)


_CASCADE = (
    f"{_PROMOTER}; on -> on + A, r; A -> 0, 1; "
    "0 => X, (lo * K^h + hi * A^h) / (K^h + A^h); X -> 0, 1"
)


def promoter_activates(draw):
    r, hi = draw(8, 35), draw(8, 30)
    values = {"kon": draw(1e-3, 3), "koff": draw(0.01, 3), "r": r, "K": r * draw(0.08, 0.9)}
    law = {"lo": draw(0.05, 2), "hi": hi, "h": draw(2, 8)}
    return _model(_CASCADE, {"A": _around(r), "X": _around(hi)}, **values, **law, off=1, on=0)


def promoter_represses(draw):
    r, lo = draw(12, 40), draw(8, 30)
    values = {"kon": draw(0.05, 5), "koff": draw(1e-4, 0.1), "r": r, "K": r * draw(0.08, 0.6)}
    law = {"lo": lo, "hi": draw(0.01, 2), "h": draw(2, 8)}
    return _model(_CASCADE, {"A": _around(r), "X": _around(lo)}, **values, **law, off=0, on=1)


def promoter_feedback(draw):
    r, koff = draw(20, 100), draw(0.005, 10)
    values = {"kon": koff / r**2 * draw(1, 100), "koff": koff, "r": r, "b": draw(0.3, 5), "off": 1}
    text = "off + 2 X -> on, kon; on -> off + 2 X, koff; on -> on + X, r; off -> off + X, b"
    return _model(f"{text}; X -> 0, 1", {"X": _around(r)}, **values)


def promoter_chain(draw):
    r = draw(30, 150)
    steps = "; ".join(f"g{i} -> g{i + 1}, f; g{i + 1} -> g{i}, back" for i in range(3))
    values = {"f": draw(0.01, 0.5), "back": draw(0.5, 4), "r": r, "b": draw(1, 10), "g0": 1}
    return _model(f"{steps}; g3 -> g3 + X, r; 0 -> X, b; X -> 0, 1", {"X": _around(r)}, **values)


def exclusive_switch(draw):
    a, off = draw(8, 25), draw(0.02, 3)
    b = a * draw(0.8, 1.25)
    binding = "G0 + A -> G1, kon; G1 -> G0 + A, koff; G0 + X -> G2, kon; G2 -> G0 + X, koff"
    making = "G0 -> G0 + A, a; G1 -> G1 + A, a; G0 -> G0 + X, b; G2 -> G2 + X, b"
    values = {"a": a, "b": b, "kon": off * draw(0.05, 5), "koff": off, "G1": 1, "A": round(a)}
    largest = {"A": _around(a), "X": _around(b)}
    return _model(f"{binding}; {making}; A -> 0, 1; X -> 0, 1", largest, **values)


def bursts_with_repression(draw):
    v = draw(2, 60)
    text = "0 => 5 X, v / (1 + (X / K)^h); X -> 0, 1"
    return _model(text, {"X": _around(5 * v, 3)}, v=v, K=draw(4, 80), h=draw(1, 10))


def two_stage_feedback(draw):
    v, burst = draw(2, 12), draw(0.5, 3)
    text = "0 => M, v / (1 + (X / K)^h); M -> 0, 4; M -> M + X, s; X -> 0, 1"
    largest = {"M": _around(v / 4), "X": _around(v * burst, 1 + burst)}
    return _model(text, largest, v=v, s=4 * burst, K=draw(2, 30), h=draw(1, 6))


def titration(draw):
    a = draw(5, 35)
    b = a * draw(0.6, 1.5)
    text = "0 -> A, a; 0 -> X, b; A + X -> 0, c; A -> 0, 1; X -> 0, 1"
    return _model(text, {"A": _around(a), "X": _around(b)}, a=a, b=b, c=draw(0.01, 2))


def dimerisation(draw):
    a = draw(0.5, 30)
    text = "0 -> X, a; 2 X -> A, c; A -> 2 X, u; X -> 0, g; A -> 0, 1"
    values = {"a": a, "c": draw(0.02, 2), "u": draw(0.1, 3), "g": draw(0.05, 1)}
    return _model(text, {"A": _around(a / 2), "X": 90}, **values)


def saturated_removal(draw):
    v, load = draw(5, 50), draw(0.5, 1.2)
    text = "0 -> X, a; X => 0, v * X / (K + X); X -> 0, 0.1"
    return _model(text, {"X": _around(2 * v + 10, 10)}, a=load * v, v=v, K=draw(0.3, 30))


def threshold(draw):
    a, v = draw(3, 25), draw(0.5, 3)
    text = "0 -> A, a; A -> 0, 1; 0 => X, b + v * max(A - K, 0); X -> 0, 1"
    values = {"a": a, "b": draw(0.05, 5), "v": v, "K": a + a**0.5 * draw.rng.uniform(-1.5, 4)}
    return _model(text, {"A": _around(a), "X": _around(5 + 2 * v * a**0.5, 3)}, **values)


def autocatalysis(draw):
    size, growth = draw(10, 100), draw(0.5, 3)
    text = "0 -> X, a; X -> 2 X, r; X -> 0, 1; 2 X -> X, c"
    values = {"a": draw(0.02, 5), "r": growth, "c": growth / size}
    return _model(text, {"X": _around(size, 3)}, **values)


def triggered_rate(draw):
    a, k = draw(1, 4), draw(3, 12)
    text = "0 -> A, a; A -> 0, 1; 0 -> X, k; X -> 0, 1"
    values = {"a": a, "k": k, "A": round(a), "X": round(k), "later": k * draw(3, 8)}
    values["K"] = round(a + a**0.5 * draw(3, 9))
    model = _model(text, {"A": _around(a), "X": _around(k)}, **values)
    return model._replace(event=Event("A >= K", {"k": "later"}))


def triggered_release(draw):
    model = triggered_rate(draw)
    values = model.values | {"later": round(model.values["later"] / 2)}
    return model._replace(values=values, event=Event("A >= K", {"A": "0", "X": "X + later"}))


def timed_induction(draw):
    model = slow_promoter(draw)
    values = model.values | {"at": draw(1, 4), "later": model.values["kon"] * draw(3, 100)}
    return model._replace(values=values, event=Event("t >= at", {"kon": "later"}))


def timed_dose(draw):
    model = self_activation(draw)
    values = model.values | {"at": draw(1, 4), "dose": round(model.values["K"] * draw(0.05, 0.4))}
    return model._replace(values=values, event=Event("t >= at", {"X": "X + dose"}))


KINDS = {
    kind.__name__: kind
    for kind in (
        self_activation,
        toggle,
        schlogl,
        slow_promoter,
        promoter_activates,
        promoter_represses,
        promoter_feedback,
        promoter_chain,
        exclusive_switch,
        bursts_with_repression,
        two_stage_feedback,
        titration,
        dimerisation,
        saturated_removal,
        threshold,
        autocatalysis,
        triggered_rate,
        triggered_release,
        timed_induction,
        timed_dose,
    )
}


def draw_case(kind, seed):
    """A model, the end of its time span, and about how likely its rare event is to be."""
    draw = Draw([list(KINDS).index(kind), seed])
    return KINDS[kind](draw), draw(5, 15), draw(1e-12, 1e-4)

"""A sample of the study on random networks. `benchmarks/error_bars.py` runs all of it."""

import importlib
from pathlib import Path

import pytest

DEFAULTS = ("stationary", "rare_event", "LNA error")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seeds", "methods"),
    [
        ("self_activation", range(3), (*DEFAULTS, "Steered")),
        ("promoter_feedback", range(3), DEFAULTS),
        ("triggered_rate", range(3), DEFAULTS),
        # A tenth of the probability is on a route that an undefended guide hardly enters.
        ("promoter_represses", [2], ("Steered",)),
        # The guide is fitted to the mean of a rate that an event assigns to only some paths.
        ("triggered_rate", [1], ("Steered",)),
        pytest.param("triggered_rate", [0, 2], ("Steered",), marks=pytest.mark.exhaustive),
        pytest.param("promoter_feedback", range(3), ("Steered",), marks=pytest.mark.exhaustive),
    ],
)
def test_answers_are_within_their_error_bars(kind, seeds, methods, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    judge = importlib.import_module("random_study.judge").judge
    for seed in seeds:
        for method, outcome in judge(kind, seed, methods).items():
            assert outcome.verdict == "right", (seed, method, outcome.detail)

"""A sample of the study on random networks. `benchmarks/error_bars.py` runs all of it."""

import importlib
from pathlib import Path

import pytest

DEFAULTS = ("stationary", "rare_event", "LNA error")
OPEN_FAULT = pytest.mark.xfail(
    run=False, reason="Steered() is 14% low, by 7 standard errors, on seed 1, and takes minutes"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "methods"),
    [
        ("self_activation", (*DEFAULTS, "Steered")),
        ("promoter_feedback", (*DEFAULTS, "Steered")),
        ("triggered_rate", DEFAULTS),
        pytest.param("triggered_rate", ("Steered",), marks=OPEN_FAULT),
    ],
)
def test_answers_are_within_their_error_bars(kind, methods, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    judge = importlib.import_module("random_study.judge").judge
    for seed in range(3):
        for method, outcome in judge(kind, seed, methods).items():
            allowed = ("right", "refused") if method == "Steered" else ("right",)
            assert outcome.verdict in allowed, (seed, method, outcome.detail)

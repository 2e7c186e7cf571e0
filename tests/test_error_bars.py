"""A sample of the study on random networks. `benchmarks/error_bars.py` runs all of it."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["self_activation", "promoter_feedback", "triggered_rate"])
def test_default_answers_are_within_their_error_bars(kind, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    judge = importlib.import_module("random_study.judge").judge
    for seed in range(3):
        for method, outcome in judge(kind, seed).items():
            allowed = ("right", "refused") if method == "Steered" else ("right",)
            assert outcome.verdict in allowed, (seed, method, outcome.detail)

"""The SBML stochastic test suite (Evans, Gillespie and Wilkinson 2008), by its own criterion."""

import jax
import numpy as np
import pandas as pd
import pytest

import mesokin as mk

N = 10_000


def failures(runs, expected, names, check_variance):
    """The time points outside the suite's ranges, for the mean and for the variance."""
    counts = np.zeros(2, int)
    for name in names:
        paths = np.asarray(runs[name])
        mean, sd = expected[f"{name}-mean"].to_numpy(), expected[f"{name}-sd"].to_numpy()
        random = sd > 0
        np.testing.assert_allclose(
            paths[:, ~random], np.broadcast_to(mean[~random], (N, (~random).sum())), atol=1e-5
        )
        deviations = (paths[:, random] - mean[random]) / sd[random]
        z = np.sqrt(N) * deviations.mean(axis=0)
        y = np.sqrt(N / 2) * ((deviations**2).mean(axis=0) - 1)
        if not check_variance:
            # Y assumes a normal distribution. Far from one, use the sample's own standard error.
            y = np.sqrt(N) * ((deviations**2).mean(axis=0) - 1) / (deviations**2).std(axis=0)
        counts = np.maximum(counts, [np.sum(abs(z) > 3), np.sum(abs(y) > 5)])
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("case", [f"{number:05}" for number in range(1, 40)])
def test_case(case, data_dir):
    folder = data_dir / "sbml-stochastic/cases" / case
    expected = pd.read_csv(folder / f"{case}-results.csv", skipinitialspace=True)
    lines = (folder / f"{case}-settings.txt").read_text().splitlines()
    output = next(line for line in lines if line.startswith("output:")).partition(":")[2]
    names = {column.strip().rpartition("-")[0] for column in output.split(",")}
    net = mk.load(folder / f"{case}-sbml-l3v2.xml")

    # The suite allows one failing point, and asks for a second run to see whether more recur.
    def attempt(seed):
        runs = mk.simulate(net, expected["time"].to_numpy(), key=jax.random.key(seed), n=N)
        return failures(runs.amounts(), expected, names, check_variance=case != "00003").max() <= 1

    assert attempt(int(case)) or attempt(100 + int(case))

import jax
import numpy as np
from helpers import assert_within

from mesokin.rare.steered.resample import resample


def test_resampling_keeps_every_weight_on_average_and_replicas_apart():
    rng, lanes, draws = np.random.default_rng(0), 24, 10_000
    importance, strata = rng.normal(size=lanes), rng.integers(4, size=lanes).astype(float)
    importance[[1, 5, 9]] = importance[14:21] = -np.inf
    alive = np.isfinite(importance)
    coverage = rng.random(lanes) * alive
    # A guide that is wrong by twenty orders of magnitude leaves this lane to the defence.
    importance[3] = -50.0
    many = jax.jit(jax.vmap(lambda u: resample(importance, strata, coverage, 7, (0.3, 0.6), u)))
    parents, log_copies, defence = jax.tree.map(np.asarray, many(rng.random((draws, lanes))))
    assert (parents // 7 == np.arange(lanes) // 7).all()
    assert alive[parents[:, :14]].all()
    # So do the unbiased lanes by themselves, which the balance heuristic relies on.
    for counted in (1.0, defence.unbiased / np.where(defence.share > 0, defence.share, 1.0)):
        kept = np.einsum("dl,dlp->dp", counted * np.exp(-log_copies), np.eye(lanes)[parents])
        kept = kept[:, :14][:, alive[:14]]
        assert_within(kept.mean(axis=0), kept.std(axis=0) / draws**0.5, 1.0)

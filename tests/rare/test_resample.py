import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_within

from mesokin.rare.steered.resample import resample


def test_resampling_keeps_every_weight_on_average_and_replicas_apart():
    rng, lanes, draws = np.random.default_rng(0), 24, 4000
    worth, rungs = rng.normal(size=lanes), rng.integers(4, size=lanes).astype(float)
    worth[[1, 5, 9]] = worth[14:21] = -np.inf
    many = jax.jit(jax.vmap(lambda u: resample(jnp.array(worth), rungs, 7, 0.3, u)))
    parents, log_copies = map(np.asarray, many(rng.random((draws, lanes))))
    assert (parents // 7 == np.arange(lanes) // 7).all()
    alive = np.isfinite(worth)
    assert alive[parents[:, :14]].all()
    kept = np.einsum("dl,dlp->dp", np.exp(-log_copies), np.eye(lanes)[parents])[:, :14][
        :, alive[:14]
    ]
    assert_within(kept.mean(axis=0), kept.std(axis=0) / draws**0.5, 1.0)

"""Other libraries' bootstrap filters, each as a function from a seed to a log-likelihood.

`particles` needs NumPy 1, so it runs in an interpreter of its own, which executes this module.
"""

import json
import sys
from collections.abc import Callable

import numpy as np

from state_space import models
from state_space.cost import measure


def with_particles(model: models.Model, ys: np.ndarray, count: int) -> Callable[[int], float]:
    import particles

    def run(seed: int) -> float:
        rng = np.random.default_rng(seed)

        class Bootstrap(particles.FeynmanKac):
            def M0(self, n):
                return self.M(0, np.tile(model.start, (n, 1)))

            def M(self, t, x):
                for _ in range(models.SUBSTEPS):
                    x = model.step(np, x, rng.standard_normal((len(x), model.noises)))
                return x

            def logG(self, t, earlier, x):
                return models.log_density(model, x, ys[t])

        sampler = particles.SMC(fk=Bootstrap(T=len(ys)), N=count, collect="off")
        sampler.run()
        return sampler.logLt

    return run


def with_cuthbert(model: models.Model, ys: np.ndarray, count: int) -> Callable[[int], float]:
    import cuthbert
    import jax
    import jax.numpy as jnp
    from cuthbert.smc import particle_filter
    from cuthbertlib.resampling import systematic

    def propagate(key, x, y):
        normals = jax.random.normal(key, (models.SUBSTEPS, model.noises))
        return jax.lax.scan(lambda x, z: (model.step(jnp, x, z), None), x, normals)[0]

    bootstrap = particle_filter.build_filter(
        lambda key: jnp.asarray(model.start),
        propagate,
        lambda earlier, x, y: models.log_density(model, x, y),
        count,
        systematic.resampling,
    )

    @jax.jit
    def run(seed):
        first, second = jax.random.split(jax.random.key(seed))
        start = bootstrap.init_prepare(key=first)
        states = cuthbert.filter(bootstrap, jnp.asarray(ys), start, key=second)
        return states.log_normalizing_constant[-1]

    return run


if __name__ == "__main__":
    chosen, count, runs = models.MODELS[sys.argv[1]](), int(sys.argv[2]), int(sys.argv[3])
    run = with_particles(chosen, models.simulate(chosen, 0)[2], count)
    print(json.dumps(measure(run, count, runs)))

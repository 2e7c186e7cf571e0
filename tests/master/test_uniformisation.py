import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import expm
from scipy import stats

from mesokin.master.generator import Generator, Relay
from mesokin.master.solvers.uniformisation import propagate
from mesokin.process.driver import Traced

CAPACITY = 400


def ladder(size, up, down, relay=None):
    """Births and deaths from no molecules. The last two states are the rim and the padding."""
    counts, last = np.arange(size), size - 1
    inner = counts < size - 2
    targets = np.where([inner, inner & (counts > 0)], [counts + 1, counts - 1], last)
    sources = np.full_like(targets, last)
    for back, onward in zip(sources, targets, strict=True):
        back[onward[onward < last]] = counts[onward < last]
    rates = jnp.stack([up * inner, down * counts * inner])
    generator = Generator(None, rates, jnp.asarray(sources), jnp.asarray(targets), relay)
    return lambda p: propagate(Traced(), generator, p, 200.0, CAPACITY)[0]


@pytest.mark.slow
def test_derivatives_in_a_far_tail_in_both_modes_and_to_second_order():
    def solved(x):
        return jnp.log(ladder(64, *x)(jnp.eye(64)[0])[45])

    def exact(x):
        return jax.scipy.stats.poisson.logpmf(45, x[0] / x[1] * -jnp.expm1(-x[1]))

    def derivatives(f):
        # The loop is there because JAX drops some kinds of derivative rule within one.
        looped = jax.grad(lambda x: jax.lax.map(f, x[None])[0])
        return jax.jit(jax.vmap(lambda x: (jax.jacfwd(f)(x), looped(x), jax.jacfwd(looped)(x))))

    # The first has a probability of 1e-58. The second nearly fills the capacity.
    points = jnp.array([[1.0, 0.1], [15.0, 1.5]])
    for found, wanted in zip(derivatives(solved)(points), derivatives(exact)(points), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9)


def test_the_gradient_by_the_start_counts_terms_that_leave_the_value_alone():
    slopes = jax.jit(jax.grad(lambda p: ladder(64, 1.0, 0.0)(p)[60]))(np.eye(64)[60])
    np.testing.assert_allclose(slopes[30:61], stats.poisson.pmf(np.arange(31), 1)[::-1], rtol=1e-9)


def test_the_gradient_by_the_start_and_by_the_chances_of_an_event():
    def start(x):
        return jnp.zeros(6).at[:2].set(jnp.array([x[3], 1 - x[3]]))

    def solved(x):
        """On reaching 4, the count falls to 0 or to 2."""
        chances, member = jnp.array([[x[2]], [1 - x[2]]]), jnp.arange(6) == 4
        relay = Relay(jnp.array([4]), jnp.array([[0], [2]]), chances, jnp.array(5), member, 1)
        return ladder(6, *x[:2], relay)(start(x))[2]

    def exact(x):
        flows = x[0] * jnp.eye(4, k=-1) + x[1] * jnp.diag(jnp.arange(1.0, 4), k=1)
        flows = flows.at[0, 3].add(x[0] * x[2]).at[2, 3].add(x[0] * (1 - x[2]))
        return (expm(flows - jnp.diag(flows.sum(axis=0))) @ start(x)[:4])[2]

    x = np.array([3.0, 0.5, 0.3, 0.8])
    value, slopes = jax.jit(jax.value_and_grad(solved))(x)
    wanted, wanted_slopes = jax.jit(jax.value_and_grad(exact))(x)
    assert value == pytest.approx(float(wanted), rel=1e-12)
    np.testing.assert_allclose(slopes, wanted_slopes, rtol=1e-10)

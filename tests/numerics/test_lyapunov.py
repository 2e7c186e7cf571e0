import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import mesokin as mk
from mesokin.numerics.linalg import expm, inverse, psd_factor


def stable(seed, size):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, size, size))
    return a - (np.linalg.eigvals(a).real.max() + 0.1) * np.eye(size), b @ b.T


def by_kronecker(jacobian, source):
    identity = jnp.eye(len(jacobian))
    operator = jnp.kron(jacobian, identity) + jnp.kron(identity, jacobian)
    return jnp.linalg.solve(operator, -source.ravel()).reshape(source.shape)


@pytest.mark.parametrize("size", [1, 3, 40])
def test_agrees_with_scipy(size):
    for seed in range(5):
        jacobian, source = stable(seed, size)
        expected = scipy.linalg.solve_continuous_lyapunov(jacobian, -source)
        error = mk.solve_lyapunov(jacobian, source) - expected
        assert np.abs(error).max() < 1e-10 * np.abs(expected).max()


def test_keeps_its_accuracy_over_fourteen_decades():
    fast, slow = 1e8, 1e-6
    covariance = mk.solve_lyapunov([[-fast, 0], [fast, -slow]], [[2 * fast, 0], [0, 0]])
    cross = fast / (fast + slow)
    np.testing.assert_allclose(covariance, [[1, cross], [cross, cross * fast / slow]], rtol=1e-12)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_derivatives_agree_with_a_kronecker_solve(size, transform):
    def loss(solver):
        return jax.jit(transform(lambda both: jnp.sin(solver(both[0], both[1]) / 50)[0].sum()))

    both = np.array(stable(0, size))
    np.testing.assert_allclose(loss(mk.solve_lyapunov)(both), loss(by_kronecker)(both), 1e-8, 1e-10)


def test_an_unstable_member_fails_alone():
    jacobian, source = stable(1, 3)
    batch = jax.vmap(mk.solve_lyapunov, (0, None))(
        np.array([jacobian, -jacobian, 0 * jacobian]), source
    )
    np.testing.assert_allclose(batch[0], by_kronecker(jacobian, source), rtol=1e-10)
    assert np.isnan(batch[1:]).all()
    with pytest.raises(mk.SolveError, match="negative real part"):
        mk.solve_lyapunov(-jacobian, source)
    with pytest.raises(mk.ModelError, match="square"):
        mk.solve_lyapunov(jacobian, source[:2])


@pytest.mark.parametrize("size", [2, 7, 30])
def test_inverse_pivots_and_batches(size):
    matrices = np.random.default_rng(size).normal(size=(3, size, size))
    matrices[:, 0, 0] = 0
    np.testing.assert_allclose(jax.vmap(inverse)(matrices), np.linalg.inv(matrices), 1e-8, 1e-10)


def test_expm_keeps_slow_modes_beside_fast_ones():
    jacobian, _ = stable(2, 4)
    np.testing.assert_allclose(expm(jacobian), scipy.linalg.expm(jacobian), 1e-11, 1e-14)
    stiff = expm(np.array([[-1e15, 0], [1e15, -0.5]]))
    np.testing.assert_allclose(stiff[1], np.exp(-0.5), rtol=1e-12)


def test_a_singular_covariance_gets_a_factor_that_keeps_the_total():
    covariance = np.diag([0.2, 0.3, 0.5]) - np.outer([0.2, 0.3, 0.5], [0.2, 0.3, 0.5])
    factor = psd_factor(jnp.array(covariance))
    np.testing.assert_allclose(factor @ factor.T, covariance, atol=1e-15)
    np.testing.assert_allclose(factor.sum(axis=0), 0, atol=1e-15)

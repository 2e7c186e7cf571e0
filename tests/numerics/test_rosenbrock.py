import jax
import jax.numpy as jnp
import numpy as np

from mesokin.numerics.rosenbrock import rosenbrock_step
from mesokin.numerics.runge_kutta import explicit_step


def exact(t):
    return jnp.array([1 / (1 + t**2)])


@jax.jit
def errors(h):
    def velocity(t, y):
        return -2 * t * y**2

    t = jnp.array(0.3)
    slope = jax.jacfwd(velocity, 1)(t, exact(t))[0]
    solver = lambda shift: lambda b: b / (shift - slope)  # noqa: E731
    step = rosenbrock_step(velocity, solver, t, exact(t), h, autonomous=False)
    return jnp.abs(
        jnp.array(
            [step.end - exact(t + h), step.at(0.4) - exact(t + 0.4 * h), step.error, step.defect]
        )
    )


def test_local_orders_of_the_step_its_interpolant_and_their_estimates():
    orders = np.log2(errors(0.02) / errors(0.01)).ravel()
    np.testing.assert_allclose(orders, [6, 5, 5, 5], atol=0.5)


def test_local_orders_of_the_explicit_step_its_interpolant_and_their_estimate():
    @jax.jit
    def errors(h):
        t = jnp.array(0.3)
        step = explicit_step(lambda t, y: -2 * t * y**2, t, exact(t), h)
        misses = step.end - exact(t + h), step.at(0.4) - exact(t + 0.4 * h), step.error
        return jnp.abs(jnp.array(misses))

    np.testing.assert_allclose(np.log2(errors(0.02) / errors(0.01)).ravel(), [6, 5, 5], atol=0.5)

"""Problems with known answers, and references in NumPy that share no code with the filters."""

import jax.numpy as jnp
import numpy as np
from scipy import integrate, stats

import mesokin as mk

Q = np.array([[0.3, 0.15, 0], [0.15, 0.2, 0.05], [0, 0.05, 0.1]])
H = np.array([[1.0, 0, 0], [0, 1, 1]])
THETA = np.array([0.7, 0.0, 0.0])


def _matrix(a, xp):
    return xp.array([[a, 0.4, 0], [-0.2, 0.8, 0.1], [0.1, 0, 0.7]])


def _transition(x, t, p):
    return _matrix(p["a"], jnp) @ x + jnp.array([0, 0.5, 0]) * jnp.sin(0.3 * t)


def _noise(x, t, p):
    return jnp.exp(p["log_q"]) * Q


LINEAR = mk.StateSpace(
    ["x1", "x2", "x3"],
    transition=_transition,
    noise=_noise,
    covariance=1.0,
    parameters={"a": 0.7, "log_q": 0.0},
)
LINEAR_SEEN = mk.Observation(
    {"y1": "x1", "y2": "x2 + x3"}, sd="sqrt(0.5 * exp(log_r))", parameters={"log_r": 0.0}
)


def _simulate_linear():
    rng = np.random.default_rng(0)
    x, ys = rng.normal(size=3), []
    for t in range(1, 101):
        x = rng.multivariate_normal(_matrix(0.7, np) @ x + [0, 0.5 * np.sin(0.3 * t), 0], Q)
        ys.append(H @ x + np.sqrt(0.5) * rng.normal(size=2))
    return np.where(rng.random((100, 2)) < 0.1, np.nan, ys)


LINEAR_YS = _simulate_linear()
LINEAR_DATA = mk.Data(np.arange(1, 101), {"y1": LINEAR_YS[:, 0], "y2": LINEAR_YS[:, 1]})


def run_linear(method, theta=THETA, key=None):
    model, seen = LINEAR.set(a=theta[0], log_q=theta[1]), LINEAR_SEEN.set(log_r=theta[2])
    return mk.run_filter(model, seen, LINEAR_DATA, method=method, key=key)


def update(mean, covariance, y, h, noise):
    """The textbook Kalman update on the entries of y that are present, and their log-density."""
    present = ~np.isnan(y)
    if not present.any():
        return mean, covariance, 0.0
    h, residual = h[present], (y - h @ mean)[present]
    spread = h @ covariance @ h.T + noise[np.ix_(present, present)]
    gain = np.linalg.solve(spread, h @ covariance).T
    distance = residual @ np.linalg.solve(spread, residual)
    density = -(distance + np.linalg.slogdet(2 * np.pi * spread)[1]) / 2
    return mean + gain @ residual, covariance - gain @ spread @ gain.T, density


def kalman(theta=THETA):
    """The log-likelihood of the linear problem, and its filtered means and sds."""
    a, mean, covariance, total, moments = _matrix(theta[0], np), np.zeros(3), np.eye(3), 0.0, []
    for t, y in enumerate(LINEAR_YS, 1):
        mean = a @ mean + [0, 0.5 * np.sin(0.3 * t), 0]
        covariance = a @ covariance @ a.T + np.exp(theta[1]) * Q
        mean, covariance, term = update(mean, covariance, y, H, 0.5 * np.exp(theta[2]) * np.eye(2))
        total += term
        moments.append((mean, np.sqrt(np.diag(covariance))))
    return total, *np.moveaxis(moments, 1, 0)


def smoothed_linear():
    """The means and sds given all the data, by conditioning the joint Gaussian of all states."""
    powers = [np.linalg.matrix_power(_matrix(0.7, np), k) for k in range(101)]
    spread = np.block(
        [[powers[t - s] if s <= t else np.zeros((3, 3)) for s in range(101)] for t in range(1, 101)]
    )
    forcing = np.outer(0.5 * np.sin(0.3 * np.arange(101)), [0, 1, 0]).ravel()
    shocks = np.kron(np.eye(101), Q)
    shocks[:3, :3] = np.eye(3)
    prior = spread @ forcing, spread @ shocks @ spread.T
    mean, covariance, _ = update(
        *prior, LINEAR_YS.ravel(), np.kron(np.eye(100), H), np.eye(200) / 2
    )
    return mean.reshape(100, 3), np.sqrt(np.diag(covariance)).reshape(100, 3)


def differences(function, x, step=1e-5):
    """The gradient by central differences."""
    return np.array(
        [(function(x + d) - function(x - d)) / (2 * step) for d in step * np.eye(len(x))]
    )


def restarted_lna(rates, stoichiometry, mean, ts, ys, h, sd, covariance=None):
    """The log-likelihood of the LNA restarted at each time, by SciPy's stiff solver."""
    size, stoichiometry = len(mean), np.array(stoichiometry, float)

    def velocity(t, y):
        x, spread = y[:size], y[size:].reshape(size, size)
        slopes = np.array([np.imag(rates(x + d, t)) for d in 1e-20j * np.eye(size)]).T / 1e-20
        jacobian, a = stoichiometry @ slopes, np.array(rates(x, t))
        change = jacobian @ spread + spread @ jacobian.T + stoichiometry * a @ stoichiometry.T
        return np.append(stoichiometry @ a, change)

    covariance, total = np.zeros((size, size)) if covariance is None else covariance, 0.0
    for start, end, y in zip([0, *ts[:-1]], ts, ys, strict=True):
        state = np.append(mean, covariance)
        if end > start:
            options = {"method": "LSODA", "rtol": 1e-9, "atol": 1e-10}
            state = integrate.solve_ivp(velocity, (start, end), state, **options).y[:, -1]
        prior = state[:size], state[size:].reshape(size, size)
        mean, covariance, term = update(
            *prior, np.atleast_1d(y), np.array(h), sd**2 * np.eye(len(h))
        )
        total += term
    return total


def birth_death_likelihood(births, decay, start, ts, emissions):
    """The exact log-likelihood and filtered means of a birth-death process, on counts below 60.

    `births(a, b)` is the mean number born in (a, b) that live at b, and `emissions` gives each
    measurement's probability at every count.
    """
    counts, total, means = np.arange(60), 0.0, []
    belief = start(counts)
    for a, b, emission in zip([0, *ts[:-1]], ts, emissions(counts), strict=True):
        survivors = stats.binom.pmf(counts[:, None], counts, np.exp(-decay * (b - a))) @ belief
        belief = np.convolve(survivors, stats.poisson.pmf(counts, births(a, b)))[:60] * emission
        total += np.log(belief.sum())
        belief /= belief.sum()
        means.append(belief @ counts)
    return total, np.array(means)


def assert_unbiased(log_likelihoods, exact):
    """A particle filter's likelihood, not its logarithm, has the exact one as its mean."""
    ratios = np.exp(np.asarray(log_likelihoods) - exact)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios)

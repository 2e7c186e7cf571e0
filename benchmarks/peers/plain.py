"""What one would write with NumPy and SciPy for a mass-action network."""

import numpy as np
from scipy import integrate, linalg, sparse
from scipy.sparse.linalg import expm_multiply

from peers.interface import Scheme


class Plain:
    """In molecule counts, for reactions whose reactants all differ."""

    def __init__(self, scheme: Scheme) -> None:
        def table(side: str) -> np.ndarray:
            rows = [[getattr(step, side).count(k) for k in scheme.initial] for step in scheme.steps]
            return np.array(rows, float)

        self.orders, self.jumps = table("reactants"), (table("products") - table("reactants")).T
        self.constants = np.array([step.constant for step in scheme.steps])
        self.start = np.array(list(scheme.initial.values()), float)
        size = len(self.start)
        places = [[*np.flatnonzero(row), size, size][:2] for row in self.orders]
        self.first, self.second = np.transpose(places)

    def rates(self, x: np.ndarray) -> np.ndarray:
        x = np.append(x, 1.0)
        return self.constants * x[self.first] * x[self.second]

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        x, rows = np.append(x, 1.0), np.arange(len(self.constants))
        slopes = np.zeros((len(rows), len(x)))
        slopes[rows, self.first] = self.constants * x[self.second]
        slopes[rows, self.second] += self.constants * x[self.first]
        return self.jumps @ slopes[:, :-1]

    def diffusion(self, x: np.ndarray) -> np.ndarray:
        return (self.jumps * self.rates(x)) @ self.jumps.T

    def steady_state(self) -> np.ndarray:
        def drift(x: np.ndarray, _: float) -> np.ndarray:
            return self.jumps @ self.rates(x)

        return integrate.odeint(drift, self.start, [0, 1e5], mxstep=10**5)[-1]

    def lna(self) -> np.ndarray:
        x, basis = self.steady_state(), linalg.orth(self.jumps)
        drift, source = (basis.T @ m @ basis for m in (self.jacobian(x), self.diffusion(x)))
        return basis @ linalg.solve_continuous_lyapunov(drift, -source) @ basis.T

    def moments(self, x: np.ndarray, c: np.ndarray, ts: np.ndarray, rtol: float) -> tuple:
        """The LNA's mean and covariance at the last of these times, from those at the first."""
        size = len(x)

        def motion(_: float, y: np.ndarray) -> np.ndarray:
            x = y[:size]
            half = self.jacobian(x) @ y[size:].reshape(size, size)
            return np.append(self.jumps @ self.rates(x), half + half.T + self.diffusion(x))

        span, start = (ts[0], ts[-1]), np.append(x, c)
        end = integrate.solve_ivp(motion, span, start, t_eval=ts, rtol=rtol, atol=rtol).y[:, -1]
        return end[:size], end[size:].reshape(size, size)

    def ekf(self, ts: np.ndarray, measured: np.ndarray, sd: float) -> float:
        """The log-likelihood of one cell's last species."""
        x, c, total = self.start, np.zeros((len(self.start),) * 2), 0.0
        for span, y in zip(zip([0, *ts], ts, strict=False), measured, strict=True):
            x, c = self.moments(x, c, np.array(span), 1e-4)
            spread, miss = c[-1, -1] + sd**2, y - x[-1]
            total -= (miss**2 / spread + np.log(2 * np.pi * spread)) / 2
            x, c = x + c[-1] * miss / spread, c - np.outer(c[-1], c[-1]) / spread
        return total

    def master_equation(self, shape: tuple[int, ...], end: float) -> np.ndarray:
        """On a box of counts that is known to suffice."""
        states = np.indices(shape).reshape(len(shape), -1)
        generator = sparse.csr_array((states.shape[1],) * 2)
        for constant, orders, jump in zip(self.constants, self.orders, self.jumps.T, strict=True):
            rates = constant * states[orders > 0].prod(axis=0)
            after = states + jump.astype(int)[:, None]
            inside = np.flatnonzero(((after >= 0) & (shape > after.T).T).all(axis=0))
            places = np.ravel_multi_index(after[:, inside], shape), inside
            generator += sparse.csr_array((rates[inside], places), generator.shape)
            generator -= sparse.diags_array(rates)
        return expm_multiply(end * generator, 1.0 * (self.start == states.T).all(axis=1))

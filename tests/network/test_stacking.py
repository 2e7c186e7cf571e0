import jax
import numpy as np
from helpers import parse

LAWS = [
    "k{i} * X{j}^n / (K^n + X{j}^n)",
    "k{i} / (1 + (X{j} / K)^2)",
    "piecewise(k{i} * exp(-X{j}), X{j} > K, min(total, 3))",
    "k{i} * sqrt(X{i}) * (1 + X{j} + 2 * X{i} + K + shifted{j})",
]


def many_laws(size):
    rng, lines = np.random.default_rng(0), ["n = 2.5; K = 1; total := X0 + X1"]
    for i in range(size):
        j = rng.integers(size)
        lines.append(f"0 => X{i}, {LAWS[i % 4].format(i=i, j=j)}; shifted{i} := X{i} - K / 4")
        lines.append(f"k{i} = {rng.uniform(1, 2)}")
    return parse("\n".join(lines))


def test_laws_that_are_evaluated_together_have_their_own_values_and_slopes():
    net = many_laws(200)
    x, change = np.random.default_rng(1).uniform(0.5, 2, (2, 200))

    def by_python(x):
        names = {k: float(v) for k, v in net.declared_values().items()}
        names |= dict(zip(net.species, x, strict=True)) | {"exp": np.exp, "sqrt": np.sqrt}
        names |= {f"shifted{i}": names[f"X{i}"] - 0.25 for i in range(200)}
        names |= {"total": names["X0"] + names["X1"], "piecewise": lambda a, c, b: a if c else b}
        laws = [repr(r).split(",", 1)[1].replace("^", "**") for r in net.reactions]
        return np.array([eval(law, names) for law in laws])

    rates, slopes = jax.jit(lambda x: jax.jvp(net.rates, (x,), (change,)))(x)
    np.testing.assert_allclose(rates, by_python(x), 1e-13)
    differences = (by_python(x + 1e-6 * change) - by_python(x - 1e-6 * change)) / 2e-6
    np.testing.assert_allclose(slopes, differences, 1e-6, 1e-8)


def test_the_program_does_not_grow_with_the_number_of_laws():
    def operations(size):
        net = parse("\n".join(f"0 => X{i}, {i + 1} / (1 + X{i // 2}^2.5)" for i in range(size)))
        return len(jax.make_jaxpr(lambda net, x: net.rates(x))(net, np.ones(size)).eqns)

    assert operations(1000) == operations(100)

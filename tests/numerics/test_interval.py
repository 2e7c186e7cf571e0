import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mesokin as mk
from mesokin.numerics.interval import enclose, hides_detail, next_jump

NEURAL = eqx.nn.MLP("scalar", "scalar", 4, 2, activation=jnp.tanh, key=jax.random.key(0))
FUNCTIONS = {
    "polynomial": lambda t: t**3 - 2 * t * t + jnp.abs(1 - t),
    "waves": lambda t: jnp.sin(3 * t) * jnp.cos(t) + jnp.tan(t / 2),
    "pulse": lambda t: jnp.exp(-jnp.square(t - 1) / 0.01) + 1 / (t - 2) + (t - 3) ** -2,
    "powers": lambda t: jnp.abs(t) ** 0.7 + 2.0**-t + jnp.sqrt(t * t + 1),
    "branches": lambda t: jnp.where((t > 1) & ~(t >= 2), t, jnp.maximum(-t, jnp.floor(t))),
    "remainder": lambda t: jnp.where(t % 1.5 < 0.2, 5.0, 1.0),
    "neural": NEURAL,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bounds_hold_on_random_intervals_and_tighten(name):
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    starts, widths = rng.uniform(-4, 4, 300), 10 ** rng.uniform(-9, 1, 300)
    lo, hi = jax.jit(jax.vmap(lambda a, b: enclose(function, a, b).bounds))(starts, starts + widths)
    values = jax.jit(jnp.vectorize(function))(starts + widths * np.linspace(0, 1, 201)[:, None])
    assert ((values >= lo - 1e-9 * abs(lo)) & (values <= hi + 1e-9 * abs(hi))).all()
    assert np.median((hi - lo)[widths < 1e-6]) < 1e-5


def test_next_jump_finds_a_brief_window_to_the_last_bit():
    def window(t):
        return jnp.where(jnp.abs(t - 500) <= 2.0**-20, 1.0, 0.0)

    search = jax.jit(lambda t: next_jump(window, t, jnp.array(1000.0)))
    opens = search(jnp.zeros(()))
    assert opens == 500 - 2.0**-20
    assert search(opens) == np.nextafter(500 + 2.0**-20, np.inf)
    assert search(search(opens)) == np.inf


def test_what_cannot_be_bounded_is_refused_by_name():
    with pytest.raises(mk.ModelError, match=r"digamma.*Input"):
        enclose(jax.lax.digamma, jnp.array(1.0), jnp.array(2.0))


@pytest.mark.parametrize("on", [False, True])
def test_a_pole_is_detail_only_while_it_reaches_the_result(on):
    times = jnp.array([0.0, 0.4, 0.6, 1.0])
    for rate in (lambda t: t + on * 1.0 / (t - 0.5), lambda t: jnp.where(on, 1 / (t - 0.5), t)):
        assert hides_detail(rate, times) == on

"""A long time course in pieces, so that it shows its progress and Ctrl-C stops it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.master.generator import Chain
from mesokin.master.solvers import breakpoints as clock
from mesokin.master.solvers.transient import ChainSolution, Marched, Stepping, held_rates, solve_by
from mesokin.master.solvers.uniformisation import Series, terms_needed
from mesokin.numerics.compiled import jit
from mesokin.process.driver import Visible

# The multiplications between two looks at the keyboard.
_PIECE = 2e8

_held_rates, _add_terms, _across = map(jit, (held_rates, Series.add_terms, Chain.across))


@jit
def _series(chain: Chain, rates: Array, epoch: Array) -> Series:
    return Series.of(chain.flow(rates, epoch))


def solve_visibly(
    chain: Chain, ts: Float[Array, " times"], stepping: Stepping, terms: float
) -> ChainSolution:
    """What `solve_transient` gives, for concrete values and about this many terms in all."""
    piece = max(1, int(_PIECE / chain.graph.sources.size))

    def hold(state: Marched, epoch: Array, rates: Array, invalid: Array) -> Marched:
        series = _series(chain, rates, epoch)
        sums = series.begin(state.p)
        needed = int(terms_needed(float(series.mean), stepping.depth, np))
        for first in range(0, needed, piece):
            count = min(piece, needed - first)
            sums = jax.block_until_ready(_add_terms(series, first, count, sums))
            driver.count(count)
        p = series.end(state.p, sums)
        invalid = state.invalid | jnp.any(invalid & (p > 0))
        return Marched(p, state.tail + series.tail(needed), invalid)

    def march(chain: Chain, stops: clock.Stops, stepping: Stepping) -> Marched:
        parts = 1 if clock.is_stepwise(chain.kinetics) else 2 * int(stepping.substeps)
        state, rows = Marched(chain.initial, jnp.zeros(()), jnp.array(False)), []
        marks = zip(np.asarray(stops.times), np.asarray(stops.epochs), strict=True)
        for (start, epoch), (end, following) in itertools.pairwise(marks):
            for i in range(parts):
                rates = _held_rates(chain, start, end, int(stepping.substeps), i)
                state = hold(state, epoch, *rates)
            state = state._replace(p=_across(chain, state.p, epoch, following))
            rows.append(state)
        return jax.tree.map(lambda *row: jnp.asarray(np.stack(row)), *rows)

    with Visible("solving", terms) as driver:
        return solve_by(march, chain, jnp.asarray(ts), stepping)

"""Runs of two networks that share as many firings as they can (Anderson's split coupling)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike, PRNGKeyArray

from mesokin.network.network import Network
from mesokin.process.status import blank_unless_ok
from mesokin.results.ensemble import Ensemble
from mesokin.results.summary import Summary
from mesokin.simulation.engine import pair
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.ensemble.chunking import Chunking, cut_into_chunks
from mesokin.simulation.ensemble.keep import Keep, Kept, checked_keep
from mesokin.simulation.ensemble.parts import Outcome, result_of
from mesokin.simulation.ensemble.problem import EnsembleProblem, pose
from mesokin.simulation.ensemble.run import run_traced
from mesokin.simulation.exact.ssa import Exact


def simulate_together(
    first: Network,
    second: Network,
    ts: ArrayLike,
    *,
    key: PRNGKeyArray,
    n: int,
    method: Simulator | None = None,
    keep: Keep = None,
) -> Ensemble | Summary:
    """`simulate` for two networks that differ only in their values, as a batch of two."""
    problems = [pose(net, ts, key, n, None, None) for net in (first, second)]
    method, kept = method or Exact(), checked_keep(first.structure, keep, ())
    layout = method.layout(first.structure, False)
    chunking = cut_into_pairs(layout, method, kept, n, len(problems[0].ts))
    outcome = run_together(chunking, kept, jax.tree.map(lambda *x: jnp.stack(x), *problems))
    outcome = outcome._replace(kept=jax.vmap(blank_unless_ok)(outcome.kept, outcome.status))
    return jax.vmap(lambda outcome: result_of(outcome, kept, n, method.title))(outcome)


def cut_into_pairs(
    layout: ReactionLayout, method: Simulator, kept: Kept, pairs: int, times: int
) -> Chunking:
    """A table's brackets are each run's own, so pairs evaluate every propensity."""
    layout = dataclasses.replace(layout, sparse=False, paired=True)
    return cut_into_chunks(layout, method, kept, pairs, times, 1)


def run_together(chunking: Chunking, kept: Kept, problems: EnsembleProblem) -> Outcome:
    """`run_traced` for two problems with one key, which are stacked along a first axis."""
    run = functools.partial(run_traced, chunking, kept)
    return jax.vmap(run, axis_name=pair.AXIS)(lax.stop_gradient(problems))

import jax
import numpy as np
import pytest
from helpers import parse

from mesokin.master.space.transitions import transitions_of
from mesokin.rare.steered.reachability import find_routes


def searched(net, visited, regulators=()):
    """The routes' counts by name, for an event on X and these visits."""
    species = net.structure.species
    counts = np.array([[state.get(name, 0.0) for name in species] for state in visited])
    moves = transitions_of(net.structure, ["X"])
    found = find_routes(
        moves,
        counts,
        np.isin(species, ["X"]),
        np.isin(species, regulators),
        lambda states: np.asarray(jax.vmap(net.propensities)(states))[:, moves.reactions],
    )
    return dict(zip(species, found.counts.T, strict=True))


def chain(name, steps):
    return "; ".join(f"{name}{i} -> {name}{i + 1}, 0.1" for i in range(steps))


@pytest.mark.parametrize("seed", range(3))
def test_a_chain_is_followed_to_its_end_whichever_early_states_are_usual(seed):
    net = parse(f"0 -> X, 1; {chain('G', 20)}; G20 -> G20 + X, 9")
    steps = np.random.default_rng(seed).choice(4, 1000, p=[0.7, 0.2, 0.07, 0.03])
    found = searched(net, [{f"G{i}": 1} for i in steps])
    assert all(found[f"G{i}"].any() for i in range(21))


def test_a_reaction_that_needs_the_ends_of_two_chains():
    net = parse(f"0 -> X, 1; {chain('G', 4)}; {chain('H', 4)}; G4 + H4 -> G4 + H4 + X, 9")
    found = searched(net, [{"G0": 1, "H0": 1}])
    assert np.any(found["G4"] * found["H4"])


def test_a_regulator_that_must_go_far_beyond_its_noise():
    net = parse("0 -> G, 4; G -> 0, 1; 0 => X, 1 + piecewise(9, G >= 25, 0)")
    assert searched(net, [{"G": n} for n in range(9)], ["G"])["G"].max() == 25


def test_no_route_where_nothing_is_dormant():
    net = parse("0 -> G, 4; G -> 0, 1; G -> G + X, 1")
    assert not len(searched(net, [{"G": n} for n in range(9)])["G"])

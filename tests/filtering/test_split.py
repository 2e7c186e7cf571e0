import itertools

import jax
import numpy as np
import pytest

import mesokin as mk
from mesokin.filtering.split import find_split


def sampled(text, signal="A", estimated=(), **options):
    net = mk.Network.parse(text)
    return find_split(net, mk.Observation({"y": signal}, **options), estimated).sampled


def test_the_splits_of_the_studies():
    seen = mk.Observation({"y": "s * phosphorylated"}, sd=1.0, parameters={"s": 1.0})
    assert find_split(mk.models.jak_stat(), seen).sampled == ("x2",)
    net = mk.models.repressilator()
    split = find_split(net, mk.Observation(net.species, sd=1.0), ("V1", "K12", "k1"))
    assert split.sampled == ("P1", "P2", "P3", "K12", "k1")
    assert split.linear == ("R1", "R2", "R3", "V1")
    assert split.linear_readings


@pytest.mark.parametrize(
    ("text", "signal", "expected"),
    [
        ("E + A <-> C, 1, 1; C -> E + P, 1", "A", ("E",)),
        ("A + B -> 0, 1; B + C -> 0, 1", "A", ("B",)),
        ("0 -> A, 1; A -> B, 2 * t", "A - B / 3", ()),
        ("0 => A, max(B, 1); B -> 0, 1", "A", ("B",)),
        ("0 => A, f; f := C / (1 + B); B -> C, 1", "A", ("B",)),
        ("A -> B, k; k = A0 * B; A0 = 2; B = 1", "A", ()),
        ("A -> B, 1", "A / B", ("B",)),
    ],
)
def test_the_fewest_species_are_sampled(text, signal, expected):
    assert sampled(text, signal, sd=1.0) == expected


def test_noise_that_is_not_normal_or_reads_a_species_needs_it_sampled():
    assert sampled("A -> B, 1", noise="poisson") == ("A",)
    assert sampled("A -> B, 1", noise="lognormal", sd=1.0) == ("A",)
    assert sampled("A -> B, 1", sd="1 + B / 10") == ("B",)


def test_a_parameter_is_followed_through_derived_values():
    text = "0 -> A, c; c = 2 * k; k = 1; A -> 0, g; g = 1; 0 -> B, b; b = 1; B = b"
    assert sampled(text, "A", ("k", "g", "b"), sd=1.0) == ("g", "b")


@pytest.mark.parametrize("seed", range(20))
def test_a_random_network_gets_a_smallest_cover_of_its_bimolecular_steps(seed):
    rng, names = np.random.default_rng(seed), "ABCDEF"
    pairs = [{*rng.choice(list(names), 2)} for _ in range(6)]
    text = "; ".join(f"{min(pair)} + {max(pair)} -> 0, 1" for pair in pairs)
    chosen = set(sampled(f"species A; {text}", sd=1.0))
    assert all(pair & chosen for pair in pairs)
    smaller = itertools.combinations(names, len(chosen) - 1)
    assert not any(all(pair & {*subset} for pair in pairs) for subset in smaller)


def test_an_override_is_checked():
    net, data = mk.Network.parse("A -> B, 1"), mk.Data([1.0], {"A": [1.0]})
    seen, key = mk.Observation("A", noise="poisson"), jax.random.key(0)
    with pytest.raises(mk.ModelError, match="A is measured as counts"):
        mk.run_filter(net, seen, data, method=mk.RBPF(sampled="B"), key=key)
    with pytest.raises(mk.UnknownNameError, match="did you mean 'A'"):
        mk.run_filter(net, seen, data, method=mk.RBPF(sampled="a"), key=key)

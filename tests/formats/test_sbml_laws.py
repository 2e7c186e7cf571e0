"""How kinetic laws become one-way reactions."""

import pytest

A, B, C, E = STATE = (7.0, 5.0, 3.0, 2.0)
K1, K2, K, TOTAL = 11.0, 13.0, 17.0, 19.0


@pytest.fixture
def model(model):
    model.species(A=A, B=B, C=C, E=E)
    model.parameters(k1=K1, k2=K2, K=K, Total=TOTAL, off=0.0, negative=-1.0)
    return model


def one_way_rates(net):
    assert not any(reaction.net_rate for reaction in net.reactions)
    return net.rates(STATE).tolist()


@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize(
    ("equation", "law", "forward", "backward"),
    [
        ("A -> B", "A - B", A, B),
        ("A + B -> C", "cell * (k1 * A * B - k2 * C)", K1 * A * B, K2 * C),
        ("A -> B", "(k1 * A - k2 * B) / (K + A + B)", K1 * A / 29, K2 * B / 29),
        ("A -> B", "k1 * E * (A - B / K) * (1 + A)^-1", K1 * E * A / 8, K1 * E * B / K / 8),
        ("A -> B", "-k2 * B + k1 * A + -1 * B / K", K1 * A, K2 * B + B / K),
        ("A -> B", "-(k2 * B - k1 * A)", K1 * A, K2 * B),
        ("A -> B", "k1 * (A - B) + k2 * (A - B / 2)", (K1 + K2) * A, (K1 + K2 / 2) * B),
        ("A -> B", "k1 * A - off * B", K1 * A, 0),
        ("A -> B", "(K - k1) * A - (K - k2) * B", 6 * A, 4 * B),
        ("A -> B", "k1 * (1 + cos(time)) * A - k2 * B", 2 * K1 * A, K2 * B),
        ("A -> B", "piecewise(k1 * A - k2 * B, time < 1, 0)", K1 * A, K2 * B),
        ("A -> C", "k1 * A * (Total - C) - k2 * C", K1 * A * (TOTAL - C), K2 * C),
        ("2 A -> B", "k1 * A * (A - 1) / 2 - k2 * B", K1 * 21, K2 * B),
        ("-> A", "k1 - k2 * A", K1, K2 * A),
    ],
)
def test_a_difference_is_split_whatever_its_mark(
    model, reversible, equation, law, forward, backward
):
    model.reaction(equation, law, reversible=reversible)
    net = model.load()
    assert one_way_rates(net) == pytest.approx([forward, backward])
    assert (net.stoichiometry[:, 0] == -net.stoichiometry[:, 1]).all()


def test_a_difference_behind_a_function_and_a_rule(model):
    model.parameters(flux=None)
    model.function("exchange", "lambda(a, b, x, y, a * x - b * y)")
    model.rule("flux", "exchange(k1, k2, A, B)")
    model.reaction("A -> B", "cell * flux", reversible=True)
    net = model.load()
    assert one_way_rates(net) == pytest.approx([K1 * A, K2 * B])
    assert [(r.name, r.mass_action) for r in net.reactions] == [("R1", True), ("R1_backward", True)]


def test_a_species_that_a_rule_sets_is_not_a_difference(model):
    model.species(free=None, boundary=True)
    model.rule("free", "Total - C")
    model.reaction("free -> C", "k1 * free", reversible=True)
    assert one_way_rates(model.load()) == pytest.approx([K1 * (TOTAL - C)])


@pytest.mark.parametrize(
    ("equation", "law", "reversible", "rate"),
    [
        ("A -> B", "k1 * A / (K + A)", True, K1 * A / 24),
        ("A -> B", "(K - k1) * A * exp(-time)", True, 6 * A),
        ("2 A -> B", "k1 * A * (A - 1) / 2", True, K1 * 21),
        ("3 A ->", "A * (A - 1) / 6 * (A - 2)", True, 35),
        ("2 A -> B", "k1 * A * (A - 1) / 2", False, K1 * 21),
        ("-> A", "k1 * (Total - A)", False, K1 * 12),
        ("-> A", "k1 * (1 - A / Total)", False, K1 * 12 / 19),
        ("-> A", "0.5 * k1 * (100 - 2 * A) * (99 - 2 * A)", False, K1 * 43 * 85),
        ("A -> B", "k1 * A * (Total - B)", False, K1 * A * 14),
        ("A -> B", "k1 * (Total - B)", False, K1 * 14),
    ],
)
def test_a_single_rate_stays_whole(model, equation, law, reversible, rate):
    model.reaction(equation, law, reversible=reversible)
    assert one_way_rates(model.load()) == pytest.approx([rate])


@pytest.mark.parametrize(
    ("law", "reversible", "rate"),
    [
        ("k1 * ln(A / B)", True, 3.70119460),
        ("(A - B) * (C - E)", True, 2),
        ("k1 * A - k2", True, 64),
        ("k1 * A * (Total - B)", True, 1078),
        ("negative * A", False, -7),
        ("negative", False, -1),
        ("-2", False, -2),
    ],
)
def test_what_cannot_be_split_is_marked_as_a_net_rate(model, law, reversible, rate):
    model.reaction("A -> B", law, reversible=reversible)
    net = model.load()
    assert [reaction.net_rate for reaction in net.set(k2="2 * K").reactions] == [True]
    assert net.kinetics().drift(net.kinetics().at_start)[1] == pytest.approx(rate)


@pytest.mark.parametrize(
    ("equation", "law", "read_as", "propensity"),
    [
        ("A + B -> C", "B * k1 * A / K", "A + B -> C", K1 * A * B / K),
        ("A -> B", "k1 * E * A^1", "A + E -> B + E", K1 * A * E),
        ("A -> B", "k1 * A * B", "A + B -> 2 B", K1 * A * B),
        ("-> A", "k1", "0 -> A", K1),
        ("2 A -> B", "k1 * A * A", "2 A => B", K1 * 49),
        ("2 A -> B", "k1 * A * (A - 1) / 2", "2 A => B", K1 * 21),
        ("2 A -> B", "k1 * A", "2 A => B", K1 * A),
        ("A + B -> C", "k1 * A", "A + B => C", K1 * A),
        ("A -> B", "k1 * A / (K + C)", "A => B", K1 * A / 20),
    ],
)
def test_mass_action_only_where_it_is_exact(model, equation, law, read_as, propensity):
    model.reaction(equation, law)
    net = model.load()
    assert [reaction.equation for reaction in net.reactions] == [read_as]
    assert net.propensities(STATE).tolist() == pytest.approx([propensity])

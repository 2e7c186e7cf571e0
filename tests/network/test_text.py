import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.network.expression import Call, evaluate
from mesokin.network.text.syntax import format_expression, parse_expression


def test_printed_network_reads_back():
    net = parse("A + B <-> C, 2, kf / 3; C => A, (C - 1)^2; when t > 1: A = 3; kf = 4; B = kf")
    again = parse(repr(net))
    assert dict(again.parameters) == dict(net.parameters)
    np.testing.assert_array_equal(again.rates([1, 2, 4]), net.rates([1, 2, 4]))


@pytest.mark.parametrize("side", ["B + B", "2 B", "2B", "2*B"])
def test_ways_to_write_two_molecules(side):
    assert parse(f"A -> {side}, 1").stoichiometry.tolist() == [[-1], [2]]


def test_a_side_has_no_exponents():
    assert parse("2E1 -> 0, 1").reactions[0].reactants == (("E1", 2),)


@pytest.mark.parametrize("name", ["S", "E", "I", "N", "pi", "beta", "lambda", "α", "exp", "None"])
def test_every_unreserved_name_is_the_users(name):
    assert parse(f"0 => X, 2 * {name} + exp(0)", {name: 3}).rates([0])[0] == 7
    assert parse(f"{name} -> 0, 2").rates([3])[0] == 6


def test_text_as_a_word_processor_leaves_it():
    typed = parse("\ufeffA + B → C, 2×k\r\nC ⇌ D,\u00a01, 3 − 1\r\n\r\nk = 1")
    clean = parse("A + B -> C, 2*k\nC <-> D, 1, 3 - 1\nk = 1")
    assert typed.structure == clean.structure
    assert dict(typed.parameters) == dict(clean.parameters)


def test_literal_rates_do_not_take_a_users_name():
    assert dict(parse("A -> B, 5; B -> A, k1", {"k1": 2}).parameters) == {"k1": 2, "k1_": 5}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("IL-6 -> IL-2, k", "'IL-6' is not a species"),
        ("A B -> C, k", "is a \\+ or a comma missing"),
        ("A -> B, -1", "negative"),
        ("S -> P, k * S", "own reactant S.*=>"),
        ("A -> B", "one rate"),
        ("A -> B, 0,3", "decimals with a point"),
        ("A <-> B, 1", "forward and a backward"),
        ("A -> B -> C, k", "one arrow"),
        (" -> B, k", "write 0"),
        ("A + -> B, k", "missing beside"),
        ("A -> B, kk", "kk has no value.*did you mean k"),
        ("A -> B, 2 k", "write products with"),
        ("A -> B, k(1 + k)", "unknown function"),
        ("A -> B, (k", "brackets"),
        ("A -> B, __import__('os')", "cannot read"),
        ("A -> B, k.real", "cannot read"),
        ("A -> t, k", "reserved"),
        ("x = 1,5", "decimal point"),
        ("X = -3", "initial value of X"),
        ("volume = 0", "volume must be positive"),
        ("k = 2", "already defined on line 1"),
        ("when X: k = 1", "not a condition"),
        ("when X > 1 k = 1", "write an event as"),
        ("hello world", "expected a reaction"),
        ("1000 A -> B, k", "at most 32"),
        pytest.param("A => B, " + "(" * 500 + "k" + ")" * 500, "too deeply", id="deep nesting"),
    ],
)
def test_an_error_gives_the_line_and_the_cause(line, cause):
    with pytest.raises(mk.ModelError, match=f"line 3: .*{cause}"):
        parse(f"k = 1\n0 -> X, k\n{line}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"parameters": {"k": 1, "kk": 2}}, "unknown parameter 'kk'"),
        ({"parameters": {"k": 1, "A": 2}}, "A is a species"),
        ({"parameters": {"k": 1}, "initial": {"a": 2}}, "did you mean 'A'"),
        ({"parameters": {"k": "2 * k"}}, "circular"),
        ({"parameters": {"k": -1}}, "rate constant of `A -> B, k` is negative"),
        ({"parameters": {"k": [1, 2]}}, "vmap"),
        ({"parameters": {"k": float("nan")}}, "not a number"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(mk.ModelError, match=cause):
        parse("A -> B, k", **arguments)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-2^2", -4),
        ("2^3^2", 512),
        ("2**-1", 0.5),
        ("8 / 4 / 2", 1),
        ("8 - 4 - 2", 2),
        ("010 + .5 + 1.e1", 20.5),
        ("1 < 2 < 3 and not 2 == 3", 1),
        ("piecewise(5, 1 > 2, 6, 2 > 1, 7)", 6),
        ("mod(-1, 3) + max(1, 2, 3) + ln(exp(2))", 7),
    ],
)
def test_expression_values(text, value):
    assert evaluate(parse_expression(text), {}, np) == pytest.approx(value)


def random_expression(rng, depth):
    if depth == 0:
        return str(rng.choice(["a", "b"])) if rng.random() < 0.6 else float(rng.integers(-3, 4))
    op = str(rng.choice(["+", "-", "*", "/", "^", "neg", "min", "<", "and", "not"]))
    args = (
        random_expression(rng, rng.integers(depth)) for _ in range(1 if op in ("neg", "not") else 2)
    )
    return Call(op, tuple(args))


def test_formatting_keeps_the_value_of_random_expressions():
    rng, values = np.random.default_rng(0), {"a": np.float64(1.7), "b": np.float64(0.3)}
    with np.errstate(all="ignore"):
        for _ in range(500):
            expr = random_expression(rng, 4)
            again = parse_expression(format_expression(expr))
            np.testing.assert_allclose(evaluate(again, values, np), evaluate(expr, values, np))


def test_powers_have_finite_derivatives_at_base_zero():
    power = parse_expression("x^n")
    for n in (0.5, 1.0, 2.0, 2.5):
        hessian = jax.hessian(lambda v: evaluate(power, {"x": v[0], "n": v[1]}))(np.array([0.0, n]))
        assert np.isfinite(hessian).all()
    assert jax.grad(lambda x: evaluate(power, {"x": x, "n": jax.numpy.array(1.0)}))(0.0) == 1


@pytest.mark.parametrize(
    "line",
    [
        "A' = -k * A",
        "A => B, k * (A - B), net",
        "0 => (-k) A, k * B",
        "when A > 1, delay = max(k, 1), priority = 2, persistent = false, "
        "values_at_trigger = true, held_before_start = false, name = dose: A = 0",
    ],
)
def test_a_line_prints_as_it_was_written(line):
    net = mk.Network.parse(f"species A B; k = 1; {line}")
    assert [repr(part) for part in (*net.reactions, *net.structure.events)] == [line]


def test_a_computed_stoichiometry_is_a_reaction_of_its_own():
    net = mk.Network.parse("step: 2 A + (n + 1) B => (n)C, 3 * A; n = 4; A = 1")
    assert [reaction.name for reaction in net.reactions] == ["step"] * 3
    assert (net.stoichiometry @ net.rates({"A": 1})).tolist() == [-6, -15, 12]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A' = 1; A -> 0, 1", "A has a rate rule"),
        ("A' = 1; A' = 2", "A has a rate rule"),
        ("A'' = 1", "write a rate rule as"),
        ("(2) A -> B, 1", "needs the whole rate law"),
        ("species A; when t > 1, wait = 2: A = 0", "line 1: cannot read 'wait = 2'"),
        ("species A; when t > 1, persistent = 0: A = 0", "true or false"),
        ("species A; when t > 1, delay = -1: A = 0", "delay .* is negative"),
        ("species A; when t > 1, delay = d: A = 0", "d has no value"),
        ("species A; unit B: amount = 2", "B has a unit"),
        ("A -> 0, 1; unit A: relative_volume = 1 + t", "changes size"),
        ("A => 0, r; readout r := A", "r has no value"),
    ],
)
def test_faults_in_rules_options_and_units(text, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.Network.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "A <-> B, 0,5",
        "A<->B,0,5",
        "A <-> B, 1,5e-3",
        "A <-> B, 2,5*k; k = 1",
        "A => B, min(A, 0,5)",
        "A => B, piecewise(0,5, A > 1, 0,1)",
    ],
)
def test_a_decimal_comma_does_not_make_two_numbers(text):
    with pytest.raises(mk.ModelError, match="could be one number or two"):
        mk.Network.parse(text)


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("A<->B,1,5", [1, 5]),
        ("A <-> B, 0.5,2", [0.5, 2]),
        ("A <-> B, 1e-3,2", [1e-3, 2]),
        ("A <-> B, k1,2; k1 = 3", [3, 2]),
        ("A => B, max(0,5*A)", [5]),
        ("A -> B, k; k = step(0: 1,10: 5, 20: 1)", [1]),
    ],
)
def test_commas_need_no_spaces(text, rates):
    assert mk.Network.parse(text).rates([1, 1]).tolist() == rates


@pytest.mark.parametrize("sign", "∅Øø⌀")
def test_signs_for_nothing(sign):
    net = mk.Network.parse(f"{sign} -> P, 10; P -> {sign}, 1")
    assert (net.species, net.stoichiometry.tolist()) == (("P",), [[1, -1]])


@pytest.mark.parametrize("text", ["null -> P, 10; P -> null, 1", "ϕ <-> P, 10, 1", "O -> P, 10"])
def test_a_word_for_nothing_is_not_taken_for_a_species(text):
    with pytest.raises(mk.ModelError, match="write 0 for nothing"):
        mk.Network.parse(text)
    meant = mk.Network.parse(f"{text}; {text.split()[0]} = 0")
    assert mk.loads(mk.dumps(meant, "crn"), "crn").species == meant.species
    assert mk.Network.parse("C <-> O, 1, 2; C = 1").species == ("C", "O")

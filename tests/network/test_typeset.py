import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.network.text.syntax import parse_expression
from mesokin.network.text.typeset import latex


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a - (b - c)", r"a - \left( b - c \right)"),
        ("(a + b) * -c", r"\left( a + b \right) \cdot \left( -c \right)"),
        ("(-2)^a / (a / b)^2", r"\frac{{\left( -2 \right)}^{a}}{{\left( \frac{a}{b} \right)}^{2}}"),
        ("(a or b) and c <= 2e-9", r"\left( a \lor b \right) \land c \le 2 \times 10^{-9}"),
        ("k_on_2 * _x * y_", r"k_{\mathrm{on\_2}} \cdot \mathrm{\_x} \cdot \mathrm{y\_}"),
        ("input * __ + a__", r"\mathrm{input} \cdot \mathrm{\_\_} + a_{\_}"),
    ],
)
def test_expressions(text, expected):
    assert latex(parse_expression(text)) == expected


def test_reactions_and_rate_equations():
    net = parse("2 A <-> B, k, g; B => 0, B / (1 + B); V' = -V; k = 1; g = 2; A = 3")
    shown = net._repr_latex_()
    for row in (
        r"2\,A &\underset{g}{\overset{k}{\rightleftharpoons}} B",
        r"B &\Longrightarrow \emptyset, \quad \mathcal{V}_{3} = \frac{B}{1 + B}",
        r"A &= - 2 \cdot k \cdot {A}^{2} + 2 \cdot g \cdot B",
        r"B &= k \cdot {A}^{2} - g \cdot B - \mathcal{V}_{3}",
        r"V &= -V",
        r"A(0) = 3",
    ):
        assert row in shown


def test_a_large_network_is_abridged():
    lines = [f"X{i} -> Hub, 1" for i in range(500)]
    shown = mk.Network._repr_latex_(
        parse("\n".join([*lines, f"all := {' + '.join(f'X{i}' for i in range(500))}"]))
    )
    assert "501 species, 500 reactions" in shown
    assert shown.count(r"\vdots") == 2
    assert len(shown) < 6000


def test_labels_are_left_out_and_batches_are_not_typeset():
    net = mk.Network([mk.Reaction("A", "0", lambda v: v["t"], name=r"$$<b>\href{x}")])
    assert "href" not in net._repr_latex_()
    assert jax.tree.map(lambda x: np.stack([x, x]), net)._repr_latex_() is None

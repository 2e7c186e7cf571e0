import math

import jax
import libsbml
import pytest

import mesokin as mk


def derivative(net, t=0.0):
    """The rate of change of each species' value at the initial state."""
    kinetics = net.kinetics()
    drift = kinetics.drift(kinetics.at_start._replace(t=t)) / kinetics.relative_volumes
    return dict(zip(net.species, drift.tolist(), strict=True))


@pytest.mark.parametrize("level", [2, 3])
def test_local_parameters_hide_global_ids(new_model, level):
    model = new_model(level=level)
    model.species(A=2.0)
    model.parameters(k=1.0, R1_k=7.0)
    model.reaction("A ->", "k * A", k=10.0)
    model.reaction("-> A", "k * own * R1_k", own=3.0)
    net = model.load()
    assert dict(net.parameters) == {"cell": 1, "k": 1, "R1_k": 7, "R1_k_": 10, "own": 3}
    assert derivative(net) == {"A": 1.0}


def test_functions_rules_time_and_reaction_ids(model):
    model.species(A=2.0, B=0.0, total=None)
    model.parameters(x=3.0, flux=None)
    model.function("less", "lambda(x, y, x - y)")
    model.function("swapped", "lambda(x, y, less(y, x))")
    model.rule("flux", "2 * R1")
    model.rule("total", "A + B")
    model.reaction("A -> B", "swapped(1, x) * total * time")
    model.reaction("-> B", "flux")
    net = model.load()
    assert (net.species, net["total"]) == (("A", "B"), 2)
    assert derivative(net, t=0.5) == {"A": -2.0, "B": 6.0}


def test_initial_assignments_keep_their_dependence(model):
    model.species(A=1.0)
    model.parameters(a=5.0, b=None, unused=None)
    model.initially("b", "3 * a")
    model.initially("A", "b^2")
    net = model.load()
    assert (net["A"], net.set(a=1.0)["A"]) == (225, 9)
    assert jax.grad(lambda net: net["A"])(net).parameters["a"] == pytest.approx(90)


def test_boundary_species_are_read_and_set_but_never_changed(model):
    model.species(A=1.0)
    model.species(Source=4.0, Sink=0.0, boundary=True)
    model.reaction("Source -> A", "3 * Source")
    model.reaction("A -> Sink", "A")
    model.reaction("Source -> Sink", "Source")
    net = model.load()
    assert derivative(net) == {"A": 11, "Source": 0, "Sink": 0}
    assert derivative(net.set(Source=1.0))["A"] == 2


def test_reserved_ids_get_an_underscore(model):
    model.species(t=2.0)
    model.parameters(volume=3.0, volume_=5.0)
    model.reaction("t ->", "volume * volume_ * t * time * when", when=7.0)
    net = model.load()
    assert [net[name] for name in ("volume", "volume_", "volume__", "when_")] == [1, 5, 3, 7]
    assert derivative(net, t=10.0) == {"t_": -2100}


def test_repeated_and_fractional_stoichiometry(model):
    model.species(A=2.0, B=0.0)
    model.reaction("A + A -> 0.5 B", "A")
    assert derivative(model.load()) == {"A": -4, "B": 1}


def test_events(model):
    model.species(A=1.0)
    model.parameters(k=1.0)
    model.event("time >= 5", delay="k", priority="-1", A="0", k="2 * k")
    model.event("true", held=False, A="3")
    model.model.getEvent(0).setUseValuesFromTriggerTime(False)
    model.model.getEvent(0).getTrigger().setPersistent(False)
    assert list(map(repr, model.load().structure.events)) == [
        "when t >= 5, delay = k, priority = -1, persistent = false, held_before_start = true, "
        "name = E1: A = 0, k = 2 * k",
        "when 1 != 0, values_at_trigger = true, held_before_start = false, name = E2: A = 3",
    ]


MATHEMATICS = {
    "root(3, 8 * x^3)": 1.0,
    "sqrt(x)": math.sqrt(0.5),
    "log(2, x) + log10(200 * x) + ln(exponentiale)": 2.0,
    "sec(x) + 2 * csc(x) + 4 * cot(x)": 1 / math.cos(0.5) + 2 / math.sin(0.5) + 4 / math.tan(0.5),
    "arcsec(1 / x) + arccot(2 * x)": math.pi / 3 + math.pi / 4,
    "arcsech(sech(x)) + arccsch(csch(x)) + arccoth(coth(x))": 1.5,
    "ceil(x) - floor(-x) + abs(-x) + cos(pi)": 1.5,
    "quotient(-7, 2) + 10 * rem(-7, 2)": -13.0,
    "max(x, 2, 1) + min(x, 3)": 2.5,
    "piecewise(1, x > 1, 2, 0 < x < 1, 3)": 2.0,
    "piecewise(1, x > 1)": math.nan,
    "xor(true, x > 0, true) + 2 * implies(x > 1, false) + 4 * !(x != 1)": 3.0,
    "plus() + times() + 1.1e-3": 1.0011,
    "avogadro": 6.02214179e23,
    "(factorial(10 * x) == 120) + factorial(0)": 2.0,
    "1 - x - 2 + (3 - x) - 4 + -x": -3.5,
    "(x && 2) + 2 * !x + piecewise(4, x - 0.5, 8)": 9.0,
}


def test_mathematics(model):
    model.species(x=0.5)
    for i, formula in enumerate(MATHEMATICS):
        model.parameters(**{f"f{i}": None})
        model.rule(f"f{i}", formula)
    net = model.load()
    found = {formula: float(net[f"f{i}"]) for i, formula in enumerate(MATHEMATICS)}
    assert found == pytest.approx(MATHEMATICS, rel=1e-12, nan_ok=True)


def test_a_long_sum_is_not_too_deep(model):
    model.species(A=1.0)
    model.reaction("-> A", " + ".join(["A"] * 1200) + " - 1" * 500)
    assert model.load().rates([2.0]).tolist() == [1900]


@pytest.mark.parametrize("level", [2, 3])
def test_concentrations_in_a_compartment_of_five(new_model, level):
    model = new_model(level=level, size=5.0)
    model.species(X=10.0).setSubstanceUnits("item")
    model.reaction("-> X", "cell * 10")
    model.reaction("X ->", "cell * X")
    net = model.load()
    assert net.volume == 5
    assert net.propensities([40]).tolist() == pytest.approx([50, 40])
    larger = net.set(cell=20.0)
    assert larger.kinetics().molecules_per_unit.tolist() == [20]
    assert larger.propensities([40]).tolist() == pytest.approx([200, 40])
    assert model.load(volume=1).propensities([40]).tolist() == pytest.approx([10, 40])


def test_molecule_scale_follows_the_units(new_model):
    def volume(level, scale=None):
        model = new_model(level=level, size=1e-15)
        model.species(X=1.0)
        if scale:
            model.unit("substance", "mole", scale)
            model.model.setSubstanceUnits("substance")
        return float(model.load().volume)

    volumes = [volume(2), volume(3) * 1e15, volume(2, -6), volume(3, -9)]
    assert volumes == pytest.approx([6.02214076e8, 1, 602.214076, 0.602214076], rel=1e-12)


def test_species_of_other_compartments_and_amounts(new_model):
    model = new_model(size=4.0)
    model.compartment("nucleus", 0.5)
    model.species(N=6.0, inside="nucleus")
    model.species(A=2.0, B=0.0)
    model.species(G=3.0, amounts=True)
    model.reaction("A -> N", "7 * A")
    model.reaction("N + G -> B", "N * G")
    net = model.load()
    kinetics = net.kinetics()
    assert net.volume == 4
    assert kinetics.molecules_per_unit.tolist() == [0.5, 4, 4, 1]
    units, scope = net.structure.units.values(), kinetics.scope(kinetics.at_start)
    assert [scope.value(unit.amount) for unit in units] == [0.5, 4, 4, 1]
    assert [scope.value(unit.concentration) for unit in units] == [1, 1, 1, 0.25]
    assert derivative(net) == pytest.approx({"N": -8, "A": -3.5, "B": 4.5, "G": -18})
    assert net.propensities([3, 8, 0, 3]).tolist() == pytest.approx([14, 18])


def test_initial_amount_of_a_concentration_and_the_reverse(new_model):
    model = new_model(size=4.0)
    model.species(A=None).setInitialAmount(8.0)
    model.species(B=None, amounts=True).setInitialConcentration(3.0)
    net = model.load()
    assert net.kinetics().initial.tolist() == [2, 12]
    assert net.set(cell=2.0).kinetics().initial.tolist() == [4, 6]


def test_a_compartment_needs_no_size(new_model):
    model = new_model(size=None)
    model.species(X=100.0, amounts=True)
    model.reaction("X ->", "0.1 * X")
    assert model.load().propensities([100]).tolist() == pytest.approx([10])


def test_reactions_may_each_have_their_own_substance_unit(model):
    model.unit("thousand", "item", 3)
    model.species(A=1.0, B=1.0)
    model.species(C=2.0).setSubstanceUnits("thousand")
    model.reaction("A -> B", "A")
    model.reaction("C ->", "3 * C")
    net = model.load()
    assert derivative(net) == pytest.approx({"A": -1, "B": 1, "C": -6})
    assert net.propensities([1, 1, 2000]).tolist() == pytest.approx([1, 6000])


@pytest.mark.parametrize("unit", ["gram", "mole"])
def test_noise_needs_a_volume_where_the_units_give_no_molecule_numbers(model, unit):
    model.species(A=1.0)
    model.species(B=0.0).setSubstanceUnits(unit)
    model.reaction("A -> B", "2 * A")
    net = model.load()
    with pytest.raises(mk.ModelError, match=r"(species B|reaction R1).*volume="):
        mk.lna(net)
    assert derivative(net) == {"A": -2, "B": 2}
    for counted in (model.load(volume=10), net.set(volume=10)):
        assert counted.propensities([10, 0]).tolist() == [20]
        assert not counted.structure.uncounted


def test_a_unit_whose_litres_cancel_counts_molecules(model):
    definition = model.unit("product", "mole", -6)
    for exponent, scale in ((-1, 0), (1, -15)):
        unit = definition.getUnit(0).clone()
        unit.setKind(libsbml.UNIT_KIND_LITRE), unit.setExponent(exponent), unit.setScale(scale)
        definition.addUnit(unit)
    model.species(A=1.0).setSubstanceUnits("product")
    assert model.load().volume == pytest.approx(602.214076)


def test_a_conversion_factor_between_units_keeps_one_molecule_a_firing(model):
    model.unit("thousand", "item", 3)
    model.parameters(f=1e-3)
    model.species(A=50.0)
    converted = model.species(B=0.0)
    converted.setSubstanceUnits("thousand"), converted.setConversionFactor("f")
    model.reaction("A -> B", "2 * A")
    net = model.load()
    assert (net.stoichiometry.tolist(), net.propensities([50, 0])) == ([[-1], [1]], 100)
    assert net.kinetics().molecules_per_unit.tolist() == [1, 1000]
    assert derivative(net.set(f=0.5)) == pytest.approx({"A": -100, "B": 50})


def test_any_other_conversion_factor_is_a_computed_stoichiometry(model):
    model.parameters(f=3.0)
    model.species(A=50.0)
    model.species(B=0.0).setConversionFactor("f")
    model.reaction("A -> 2 B", "A")
    net = model.load()
    assert derivative(net) == {"A": -50, "B": 300}
    with pytest.raises(mk.ModelError, match="stoichiometry of B in R1"):
        mk.lna(net)


def test_a_stoichiometry_is_a_number_unless_it_reads_something(model):
    model.species(A=1.0, B=0.0, C=0.0)
    model.parameters(k=3.0)
    reaction = model.reaction("A -> B + C", "5 * A")
    for reference, name in zip(reaction.getListOfProducts(), "nm", strict=True):
        reference.setId(name)
    model.initially("n", "1 + 1")
    model.initially("m", "n * k")
    net = model.load()
    assert [reaction.equation for reaction in net.reactions] == ["A -> 2 B", "0 => C"]
    assert derivative(net.set(k=4.0)) == {"A": -5, "B": 10, "C": 40}
    with pytest.raises(mk.ModelError, match="n is a running formula"):
        net.set(n=3.0)


def test_stoichiometry_math_of_level_2(new_model):
    model = new_model(level=2)
    model.species(A=3.0, B=0.0)
    reaction = model.reaction("A -> B", "2")
    for reference, formula in ((reaction.getReactant(0), "A"), (reaction.getProduct(0), "1 / 4")):
        reference.createStoichiometryMath().setMath(libsbml.parseL3Formula(formula))
    assert derivative(model.load()) == {"A": -6, "B": 0.5}


def test_rate_of_a_concentration_in_a_growing_compartment(new_model):
    model = new_model(size=2.0)
    model.species(A=3.0)
    model.parameters(k=5.0, slope=None, still=None)
    model.function("speed", "lambda(x, rateOf(x))")
    model.rule("cell", "4", "Rate")
    model.rule("slope", "speed(A)")
    model.rule("still", "rateOf(k)")
    model.reaction("2 A ->", "k")
    net = model.load()
    assert (net["slope"], net["still"]) == ((-10 - 3 * 4) / 2, 0)


def test_negative_values_are_for_the_rate_equations_only(model):
    model.species(A=-2.0)
    model.species(Level=-3.0, boundary=True)
    model.reaction("A ->", "A * Level")
    net = model.load()
    assert derivative(net) == {"A": -6, "Level": 0}
    assert net.kinetics().valid
    with pytest.raises(mk.ModelError, match="R1"):
        mk.lna(net)


def runaway_functions(model):
    model.function("f", "lambda(x, x * x * x * x * x * x * x * x)")
    model.reaction("A ->", "f(f(f(f(f(f(f(f(f(f(f(f(A))))))))))))")


def qualitative(model):
    model.document.enablePackage(
        "http://www.sbml.org/sbml/level3/version1/qual/version1", "qual", True
    )
    model.document.setPackageRequired("qual", True)
    gene = model.model.getPlugin("qual").createQualitativeSpecies()
    gene.setId("gene")
    gene.setCompartment("cell")
    gene.setConstant(False)


def random_function(model):
    model.function("draw", "lambda(m, s, m)")
    model.model.getFunctionDefinition(0).setAnnotation(
        '<distribution xmlns="http://sbml.org/annotations/distribution"/>'
    )
    model.initially("k", "draw(1, 2)")


REFUSALS = {
    r"algebraic rules.*line \d+": lambda m: m.rule("k", "k - 1", "Algebraic"),
    r"a rule and reaction R1 change A": lambda m: (
        m.rule("A", "1", "Rate"),
        m.reaction("A ->", "k"),
    ),
    r"assignment rule and an event set k": lambda m: (m.rule("k", "1"), m.event("A > 1", k="2")),
    r"R1 is a reaction": lambda m: (m.reaction("A ->", "k"), m.rule("R1", "1")),
    r"random distributions.*draw": random_function,
    r"without a kinetic law.*R1": lambda m: m.reaction("A ->", "A").unsetKineticLaw(),
    r"delay\(\).*R1": lambda m: m.reaction("A ->", "delay(A, 1)"),
    r"rateOf\(\).*\(k\)": lambda m: (m.rule("k", "time"), m.initially("A", "rateOf(k)")),
    r"package qual": qualitative,
    r"R1 uses q": lambda m: m.reaction("A ->", "q * A"),
    r"R1 refers to Z": lambda m: m.reaction("Z ->", "k"),
    r"R1 calls g": lambda m: m.reaction("A ->", "g(A)"),
    r"calls itself": lambda m: (m.function("g", "lambda(x, g(x))"), m.rule("k", "g(1)")),
    r"f expands to more than": runaway_functions,
    r"circular definition": lambda m: (m.rule("k", "A"), m.initially("A", "k")),
    r"B has no value": lambda m: m.species(B=None),
    r"id k is used": lambda m: m.species(k=1.0),
    r"size of compartment cell must be positive": lambda m: m.initially("cell", "0"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_construct_and_the_element(model, message):
    model.species(A=1.0)
    model.parameters(k=1.0)
    REFUSALS[message](model)
    with pytest.raises(mk.ModelError, match=message):
        model.load()


def test_fast_reactions_are_refused(new_model):
    model = new_model(level=2)
    model.species(A=1.0)
    model.reaction("A ->", "A").setFast(True)
    with pytest.raises(mk.ModelError, match=r"fast reactions.*R1"):
        model.load()


def test_the_xml_declaration_may_be_anything_or_missing(model, load_text):
    model.species(A=3.0)
    body = model.text.partition("\n")[2]
    for start in ("", "\ufeff", "\n<?xml version='1.0' encoding='utf-8' standalone='no'?>\r\n"):
        assert load_text("model.sbml", start + body)["A"] == 3


def test_malformed_xml_gives_the_line(model, load_text):
    model.species(A=3.0)
    line = model.text.partition("<species ")[0].count("\n") + 1
    with pytest.raises(mk.ModelError, match=rf"line {line}: not valid SBML: .*initialConc"):
        load_text("model.xml", model.text.replace('Concentration="3"', 'Concentration="3,5"'))
    with pytest.raises(mk.ModelError, match="not valid SBML"):
        load_text("model.xml", model.text[:-30])

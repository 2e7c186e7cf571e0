import re
import resource

import jax
import jax.numpy as jnp
import libsbml
import numpy as np
import pytest
from helpers import KEY, parse

import mesokin as mk
from mesokin.formats.load import loads
from mesokin.formats.save import dumps, save
from mesokin.network.expression import ARITY, Call, evaluate
from mesokin.network.text.syntax import format_expression, parse_expression

SPECIES = ["α", "alpha", "time", "E1", "net", "avogadro", "蛋白", "_x"]
PARAMETERS = ["pi", "lambda", "λ", "exp", "INF", "R1", "compartment", "unit", "é", "substance"]
DIMERS = parse("2 α -> B, k; B -> 0, 1 / 3; k = 0.1; α = 3; volume = 10")


def random_model(seed):
    """Awkward names, every kind of rate, two compartments, derived values and events."""
    rng = np.random.default_rng(seed)
    a, b, c, d = rng.choice(SPECIES, 4, replace=False)
    k, g, h, u, f, size = rng.choice(PARAMETERS, 6, replace=False)
    x = iter(rng.uniform(0.5, 2, 20).tolist())
    always = [
        f"2 {a} <-> {b}, {k}, {next(x)}; feed: 0 -> {a}, {h}; {c} => 2 {d}, {f} / (1 + {f})",
        f"{k} = {next(x)}; {g} = {next(x)}; {h} = 2 * {g}; {u} = {next(x)}; {size} = {next(x)}",
        f"{a} = {next(x)}; {c} = 3 * {k}; {f} := {u} * {c} * exp(-{b}); volume = {20 * next(x)}",
    ]
    sometimes = [
        f"{a} + {b} + {d} -> {d} + {c}, {g} * (1 + sin(t))",
        f"3 {b} -> 0, {next(x)}e-05 * volume",
        f"unit {c} {d}: relative_volume = {size}",
        f"when t >= 1: {a} = {a} / 2, {g} = {k}; when t >= 1: {d} = {a} + {g}",
        f"when t >= 0, name = start: {b} = 1",
        f"when {c} < 2 * {k} and t > 0.1: {u} = 2 * {u}; when {b} >= 0: {c} = 9",
        f"readout total := {a} + 2 * {b}",
    ]
    return parse("\n".join([*always, *(line for line in sometimes if rng.random() < 0.6)]))


def plain(sbml):
    """The file as other tools see it."""
    return re.sub(r"(?s)<annotation>.*</annotation>", "", sbml)


def assert_same(net, other):
    assert other.structure == net.structure
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(jax.tree.leaves(other))) == jax.tree.map(
        np.ndarray.tolist, jax.device_get(jax.tree.leaves(net))
    )


def assert_valid(sbml):
    document = libsbml.readSBMLFromString(sbml)
    document.setConsistencyChecks(libsbml.LIBSBML_CAT_UNITS_CONSISTENCY, False)
    document.setConsistencyChecks(libsbml.LIBSBML_CAT_MODELING_PRACTICE, False)
    document.checkConsistency()
    assert not document.getErrorLog().toString()


def ids_of(sbml):
    found = re.findall(r'<(?:species|parameter|compartment) id="(\w+)" name="(\w+)"', sbml)
    return {name: identifier for identifier, name in found}


@pytest.mark.parametrize("seed", range(12))
def test_a_saved_network_loads_as_the_same_network(seed, tmp_path):
    net = random_model(seed)
    for name in ("model.crn", "model.XML"):
        save(net, tmp_path / name)
        assert_same(net, mk.load(tmp_path / name))
    assert_valid(dumps(net, "sbml"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.XML", "model.crn"]


RULES = {
    "growth": "V' = 0.3 * V; V = 2; 0 => A, 1; A => 0, A; species B; B = 3; "
    "unit A B: relative_volume = V, amount = V; when t >= 1: V = V / 2",
    "a size that is no name": "A => B, A; A = 2; unit A: relative_volume = 1 + t^2; volume = 5",
    "net rate": "A => B, 2 * (A - B) - 1, net; 0.00001 A => 1.5 B, A; A = 3; volume = ?",
    "stoichiometry": "make: A => (n) B + (1 + t) C, A; (n) B => 0, 0.1 * B; n = 2.5; A = 1",
    "event options": "A -> 0, 1; A = 2; k = 1; f := k\n"
    "when A < 1, delay = 0.25, values_at_trigger = true: A = 3 * A\n"
    "when t > 1.1: k = k + 1; when t > 1.1, priority = -k: k = 3 * k\n"
    "when t > 0.1 and t < 0.2, delay = 1, persistent = false: k = 0",
    "amounts": "A -> B, 2; A = 5; cell = 3; nucleus = 0.5; volume = 1e3\n"
    "unit A: relative_volume = 1 / 3, amount = 1, concentration = 1 / cell\n"
    "unit B: relative_volume = nucleus / 3, amount = nucleus",
}
DRIVEN = parse(
    "0 -> A, 2 * light; A -> 0, g; g = 0.5 + heat; volume = 10",
    {"light": mk.Input([0.2, 0.7, 1.5], [1, 5, 0], "step"), "heat": mk.Input([0.5, 1], [0, 2])},
)


@pytest.mark.parametrize("name", RULES)
def test_what_only_the_rate_equations_follow_is_kept_too(name):
    net = parse(RULES[name])
    for form in ("crn", "sbml"):
        again = loads(dumps(net, form), form)
        assert dumps(again, "crn") == dumps(net, "crn")
        assert (again.reactions, again.structure.events) == (net.reactions, net.structure.events)
        assert again.structure.units == net.structure.units
        assert again.structure.uncounted == net.structure.uncounted
    assert_valid(dumps(net, "sbml"))


@pytest.mark.parametrize("form", ["crn", "sbml"])
def test_inputs_are_kept(form):
    assert_same(DRIVEN, loads(dumps(DRIVEN, form), form))


def test_a_long_sum_and_the_truth_of_one_value_read_back():
    total = Call("+", tuple(Call("*", (float(i), "A")) for i in range(5000)))
    net = mk.Network([], initial={"A": 5}, species="A", formulas={"total": total})
    assert_same(net, loads(dumps(net, "crn"), "crn"))
    assert evaluate(parse_expression(format_expression(Call("and", (5.0,)))), {}, np) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "net",
    [*map(random_model, (0, 1, 2)), *map(parse, RULES.values()), DRIVEN],
    ids=["random 0", "random 1", "random 2", *RULES, "inputs"],
)
def test_roadrunner_follows_the_same_time_course(net):
    import roadrunner

    sbml, ts = dumps(net, "sbml"), np.linspace(0, 2.05, 12)
    ids, ours, runner = ids_of(sbml), mk.ode(net, ts, rtol=1e-9), roadrunner.RoadRunner(sbml)
    runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = 1e-10, 1e-12
    names = net.structure.outputs
    is_concentration = re.findall(r'<species id="(\w+)"[^>]*OnlySubstanceUnits="false"', sbml)
    selections = [f"[{ids[k]}]" if ids[k] in is_concentration else ids[k] for k in names]
    theirs = runner.simulate(times=ts.tolist(), selections=selections)
    assert np.asarray(theirs) == pytest.approx(np.asarray(ours.values), rel=1e-5, abs=1e-7)


@pytest.mark.slow
def test_roadrunner_evaluates_every_operator_alike():
    import roadrunner

    def example(op):
        count = max(ARITY[op][0], min(ARITY[op][1], 3))
        return Call(op, ("b",) if op in ("acosh", "factorial") else ("a", "c", "b")[:count])

    values = {"a": 0.7, "b": 3.0, "c": -2.0}
    formulas = {f"f{i}": example(op) for i, op in enumerate(ARITY)}
    formulas["mixed"] = "(a < b) * 2 + piecewise(1e-20, a - a, -1e300, not c, min(1e999, 5))"
    net = mk.Network([], values, species=["X"], formulas=formulas)
    assert_valid(dumps(net, "sbml"))
    runner = roadrunner.RoadRunner(dumps(net, "sbml"))
    for name, expr in net.structure.formulas.items():
        assert runner[name] == pytest.approx(evaluate(expr, values, np)), format_expression(expr)


@pytest.mark.parametrize("text", [mk.models.text("gene_feedback"), RULES["amounts"]])
def test_without_the_annotation_the_molecules_and_propensities_are_the_same(text):
    net = parse(text)
    other = loads(plain(dumps(net, "sbml")), "sbml")
    counts = np.random.default_rng(0).integers(1, 50, len(net.species))
    for read in (lambda x: x.kinetics().molecules_per_unit, lambda x: x.propensities(counts)):
        assert np.asarray(read(other)) == pytest.approx(np.asarray(read(net)), rel=1e-12)


@pytest.mark.slow
def test_a_reloaded_network_gives_the_same_runs():
    net = random_model(1)
    first, second = (
        mk.simulate(x, [1.5], key=KEY, n=4) for x in (net, loads(dumps(net, "sbml"), "sbml"))
    )
    assert first.firings.sum() > 100
    assert first.to_dataframe().equals(second.to_dataframe())


def edited(net, change):
    document = libsbml.readSBMLFromString(dumps(net, "sbml"))
    change(document.getModel())
    return libsbml.writeSBMLToString(document)


def test_values_that_another_tool_edits_are_read():
    def change(model):
        model.getParameter("k").setValue(2.0)
        model.getSpecies("alpha").setInitialConcentration(5.0)
        model.setNotes("<p xmlns='http://www.w3.org/1999/xhtml'>Fitted</p>")

    net = loads(edited(DIMERS, change), "sbml", volume=4)
    assert (net["α"], net.volume) == (5, 4)
    assert net.propensities([7, 0])[0] == pytest.approx(2 * 7 * 6 / 4)
    for seed in range(4):
        again = loads(edited(random_model(seed), lambda model: None), "sbml")
        assert again.structure == random_model(seed).structure


def test_a_model_that_another_tool_changed_is_read_from_its_sbml():
    def change(model):
        model.getReaction(1).getKineticLaw().setMath(libsbml.parseL3Formula("volume * 7 * B"))

    with pytest.warns(mk.MesokinWarning, match="changed after mesokin wrote it"):
        net = loads(edited(DIMERS, change), "sbml")
    assert net.rates({"alpha": 2, "B": 1}).tolist() == pytest.approx([0.4, 7])


@pytest.mark.parametrize("form", ["crn", "sbml"])
def test_labels_of_reactions_and_events_cannot_add_to_a_file(form):
    label = "x</annotation>\x07\nk = 5; when #"
    events = [mk.Event("t > 1", {"A": 0}, name=label)]
    reactions = [mk.Reaction("A", "0", "k", name=name) for name in (label, "when", "2")]
    again = loads(dumps(mk.Network(reactions, {"k": 1}, events=events), form), form)
    assert (len(again.reactions), len(again.structure.events), again["k"]) == (3, 1, 1)


def test_a_failed_save_leaves_the_file_as_it_was(tmp_path):
    path = tmp_path / "model.xml"
    path.write_text("earlier")
    learned = mk.Network([mk.Reaction("0", "P", law=lambda v: jnp.exp(-v["P"]), name="make")])
    with pytest.raises(mk.ModelError, match=r"make \(0 => P\) is a Python function"):
        save(learned, path)
    with pytest.raises(mk.ModelError, match="concrete values"):
        jax.jit(lambda net: save(net, path))(DIMERS)
    with pytest.raises(mk.ModelError, match="a batch of networks"):
        save(jax.tree.map(lambda x: np.stack([x, x]), DIMERS), path)
    with pytest.raises(mk.ModelError, match=r"must end in \.crn, \.xml, \.sbml$"):
        save(DIMERS, tmp_path / "model.ant")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # as if the disk filled up
    try:
        with pytest.raises(OSError, match="too large"):
            save(DIMERS, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_saving_through_a_link_keeps_the_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real.crn", tmp_path / "link.crn"
    real.touch(0o600)
    link.symlink_to(real)
    save(DIMERS, link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert_same(DIMERS, mk.load(real))


@pytest.mark.parametrize("name", ["result.json", "result.xml"])
def test_only_a_network_can_be_saved(tmp_path, name):
    with pytest.raises(mk.ModelError, match="a fit or a posterior can be saved, not a Data"):
        mk.save(mk.Data([0], {"x": [1]}), tmp_path / name)

"""The planner's choices, its refusals, and the controls that steer it."""

import numpy as np
import pandas as pd
import pytest
import trials

import sommerpy as sp
from sommerpy.engines.planner import plan


def genomic(lines, markers, environments, random, rcov=None, share=1.0):
    rng = np.random.default_rng(0)
    K = sp.A_mat(pd.DataFrame(rng.integers(0, 3, (lines, markers)), [f"g{i}" for i in range(lines)]))
    data = pd.MultiIndex.from_product([range(environments), K.labels], names=["env", "id"]).to_frame(index=False)
    data = data.assign(y=rng.normal(size=len(data))).sample(frac=share, random_state=0)
    return sp.MixedModel.from_formula("y ~ 1", data, random, rcov, context={"K": K}).design.problem()


@pytest.mark.parametrize(
    ("route", "shape"),
    [
        ("direct", (2500, 2600, 1, "vsm(ism(id), Gu=K)")),
        ("henderson", (2500, 100, 1, "vsm(ism(id), Gu=K)")),
        ("spectral", (500, 600, 5, "vsm(usm(env), ism(id), Gu=K)", "vsm(usm(env), ism(id))", 0.95)),
        ("schur", (300, 400, 30, "vsm(fam(env, k=2), ism(id), Gu=K)", None, 0.5)),
        ("henderson", (500, 10, 20, "id + env")),
    ],
)
def test_each_route_is_chosen_where_it_is_far_cheaper(route, shape):
    chosen = plan(genomic(*shape), True, sp.mmes_control())
    assert chosen.route.name == route
    assert set(chosen.counters["estimates"]) == {"henderson", "direct", "spectral", "schur"}


def test_the_plan_is_that_of_the_fit():
    model = trials.model("vsm(usm(env), ism(id), Gu=K)")
    table = model.plan(reml=False)
    taken = model.fit(reml=False).engineDiagnostics["plan"]
    assert table.index[table["chosen"]].tolist() == [table.index[0]] == [taken["route"]]
    assert table["memoryMB"].iloc[0] * 2**20 == taken["estimates"][taken["route"]]["bytes"]
    assert table["flops"].iloc[0] == table["flops"].min()
    assert "fam, rrm or csm" in table.loc["schur", "verdict"]
    assert model.plan(control={"formulation": "direct"}).index.tolist() == ["direct"]


def test_a_fit_is_refused_just_below_its_planned_memory():
    model = trials.model("id")
    needed = model.plan()["memoryMB"].min()
    assert model.fit(control={"execution": {"denseMemoryMB": 1.001 * needed}}).converged
    less = {"execution": {"denseMemoryMB": 0.999 * needed}}
    assert not model.plan(control=less)["chosen"].any()
    with pytest.raises(ValueError, match=r"needs at least .* MB .*Raise execution.denseMemoryMB"):
        model.fit(control=less)
    assert model.fit(covPar=[1.0, 1.0], control=less).converged


def crossed(random):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(0, [240, 240, 4], (3000, 3)), columns=["a", "b", "trait"])
    y = rng.normal(size=240)[data["a"]] + rng.normal(size=240)[data["b"]] + rng.normal(size=len(data))
    return sp.MixedModel.from_formula("y ~ 1", data.assign(y=y), random)


REMEDIES = {"An exact route": {}, "'pcg'": {"solve": {"method": "pcg"}}, "'sketch'": {"formulation": "sketch"}}


@pytest.mark.parametrize(
    ("random", "reml", "control", "megabytes", "offered"),
    [
        ("a + b", True, {"formulation": "direct"}, 200, ["An exact route", "'pcg'", "'sketch'"]),
        ("a + b", True, {}, 8, ["'pcg'"]),
        ("a + b", False, {}, 8, []),
        ("a + b", True, {"output": {"inverse": 1}}, 8, []),
        ("vsm(dsm(trait), ism(a)) + b", True, {"formulation": "direct"}, 60, ["An exact route", "'pcg'"]),
    ],
)
def test_a_refusal_offers_the_routes_that_work(random, reml, control, megabytes, offered):
    model = crossed(random)
    limit = {"execution": {"denseMemoryMB": megabytes}}
    with pytest.raises(ValueError, match="needs at least") as refusal:
        model.fit(reml, control | limit)
    assert [words for words in REMEDIES if words in str(refusal.value)] == offered
    assert "usm" not in str(refusal.value) and "Gu" not in str(refusal.value)
    for words in offered:
        assert model.fit(reml, REMEDIES[words] | limit).converged


@pytest.mark.parametrize(
    ("random", "words", "cheaper"),
    [
        ("vsm(usm(env), ism(id))", "fam or dsm for usm", "vsm(dsm(env), ism(id))"),
        ("vsm(fam(env, k=2), ism(id))", "a smaller k", "vsm(fam(env, k=1), ism(id))"),
        ("vsm(ism(id), Gu=K)", "a pedigree for a dense Gu", None),
    ],
)
def test_a_refusal_names_what_makes_the_model_dear(random, words, cheaper):
    model = trials.model(random)
    with pytest.raises(ValueError, match=f"A cheaper model would have {words}"):
        model.fit(control={"execution": {"denseMemoryMB": 0.001}})
    assert cheaper is None or trials.model(cheaper).plan()["memoryMB"].min() < model.plan()["memoryMB"].min()


def test_memory_that_runs_out_during_a_fit_is_an_error_with_advice(monkeypatch):
    def fail(self, covariances, weights):
        raise MemoryError

    monkeypatch.setattr("sommerpy.engines.direct.Direct.at", fail)
    with pytest.raises(ValueError, match="ran out of memory.*denseMemoryMB"):
        trials.model("id").fit(control={"formulation": "direct"})


@pytest.mark.parametrize(
    ("control", "random", "rcov", "reason"),
    [
        ({"formulation": "spectral"}, "id", None, "needs a random term with Gu"),
        ({"formulation": "spectral"}, "vsm(ism(id), Gu=K)", "vsm(usm(env), ism(plot))", "only within the levels"),
        ({"solve": {"blockSchur": "force"}}, "vsm(usm(env), ism(id), Gu=K)", None, "fam, rrm or csm"),
        ({"solve": {"blockSchur": "force"}}, "vsm(dsm(env), ism(id), Gu=K)", "vsm(usm(env), ism(plot))", "independent"),
    ],
)
def test_a_forced_route_is_refused_with_the_reason(control, random, rcov, reason):
    with pytest.raises(ValueError, match=reason):
        trials.model(random, rcov).fit(control=control)


def test_rotation_asks_for_the_spectral_engine():
    model = trials.model("vsm(dsm(env), ism(id), Gu=G, rotation=TRUE)")
    assert model.fit().engineDiagnostics["engine"] == "spectral"
    with pytest.raises(ValueError, match="rotation"):
        model.fit(control={"formulation": "direct"})


@pytest.mark.parametrize("reml", [True, False])
def test_every_route_gives_the_same_fit(reml):
    model = trials.model("vsm(csm(env), ism(id), Gu=G) + col", "vsm(dsm(env), ism(units))")
    controls = [{"formulation": "spectral"}, {"solve": {"blockSchur": "force"}}, {"solve": {"method": "ldlt"}}]
    direct = model.fit(reml, {"formulation": "direct"})
    for fit in (model.fit(reml, control) for control in controls):
        assert fit.llf == pytest.approx(direct.llf, abs=1e-8)
        pd.testing.assert_frame_equal(fit.varcomp, direct.varcomp, rtol=1e-5)
        pd.testing.assert_frame_equal(fit.pev[0], direct.pev[0], rtol=1e-5)
        pd.testing.assert_series_equal(fit.bse, direct.bse, rtol=1e-5)


@pytest.mark.parametrize(
    ("control", "complaint"),
    [
        ({"solver": {}}, "Did you mean 'solve'"),
        ({"convergence": {"maxiters": 5}}, "Did you mean 'maxIters'"),
        ({"convergence": 5}, "must be a dict"),
        ({"formulation": "fast"}, "formulation must be one of"),
        ({"convergence": {"likelihoodTol": -1}}, "positive"),
        ({"update": {"blendWeight": 2.5}}, "blendWeight"),
        ({"formulation": "direct", "solve": {"method": "ldlt"}}, "cannot go with"),
        ({"solve": {"method": "pcg"}, "output": {"inverse": 1}}, "output.inverse"),
    ],
)
def test_wrong_controls_are_named(control, complaint):
    with pytest.raises(ValueError, match=complaint):
        sp.mmes_control(**control)


def test_the_objective_can_be_given_either_way_but_not_both():
    model = trials.model("id")
    assert model.fit(control={"task": {"objective": "ml"}}).llf == model.fit(reml=False).llf != model.fit().llf
    with pytest.raises(ValueError, match="contradicts"):
        model.fit(reml=True, control={"task": {"objective": "ml"}})

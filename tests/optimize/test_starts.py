import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import trials

import sommerpy as sp
from sommerpy.optimize import search

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import hard_problems  # noqa: E402

ONLY_THE_START = {"convergence": {"maxIters": 0}}


def test_a_fit_at_its_limit_warns_and_resumes():
    model = trials.model("vsm(usm(env), ism(id))")
    with pytest.warns(sp.ConvergenceWarning, match="convergence.maxIters after 2 iterations"):
        early = model.fit(control={"convergence": {"maxIters": 2}})
    resumed = model.fit(start=early)
    assert not early.converged and resumed.history["LogLik"].iloc[0] == pytest.approx(early.llf, abs=1e-9)
    assert resumed.converged and resumed.llf == pytest.approx(model.fit().llf, abs=1e-5)
    assert len(model.fit(start=resumed).history) <= 2


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        (("id", None), ("vsm(usm(cbind(1, x)), ism(id)) + dam", "vsm(dsm(env), ism(units))")),
        (("vsm(dsm(env), ism(id), Gu=K)", None), ("vsm(usm(env), ism(id), Gu=K)", None)),
        (("vsm(dsm(env), ism(id))", None), ("vsm(fam(env), ism(id))", None)),
        (("vsm(rrm(env, k=1), ism(id))", None), ("vsm(rrm(env, k=2), ism(id))", None)),
        (("id + env:col", None), ("id + env:col", "dsumm(vsm(ar1m(col), ar1m(row)), by=env, levels=['a', 'b'])")),
        (("vsm(usm(env), ism(id))", None), ("vsm(csm(env), ism(id))", None)),
    ],
)
def test_a_warm_start_reaches_the_same_maximum(smaller, larger):
    model = trials.model(*larger)
    warm = model.fit(start=trials.model(*smaller).fit())
    assert warm.converged and warm.llf == pytest.approx(model.fit().llf, abs=1e-4)


@pytest.mark.filterwarnings("ignore::sommerpy.ConvergenceWarning")
def test_terms_are_matched_and_fixed_values_win():
    small = trials.model("vsm(csm(env), ism(id)) + vsm(ism(dam), Gu=ped)").fit()
    model = trials.model("dam + vsm(usm(env), ism(id))", "vsm(ism(units), sigma2=0.7, fixedSigma2=True)")
    warm, cold = (model.fit(start=start, control=ONLY_THE_START) for start in (small, None))
    np.testing.assert_allclose(warm.covariance(1), 0.95 * small.covariance(0) + 0.05 * cold.covariance(1))
    np.testing.assert_array_equal(warm.covariance(0), cold.covariance(0))  # another relationship is another term
    assert warm.covariance(-1).iloc[0, 0] == 0.7


def test_a_start_on_the_boundary_does_not_trap_em():
    data = trials.trial()
    flat = sp.mmes("y ~ 1", "id", data=data.assign(y=data["y"] - data.groupby("id")["y"].transform("mean")))
    fit = sp.mmes("y ~ 1", "id", data=data, start=flat, control={"update": {"blendWeight": 1}})
    assert flat.varcomp["estimate"].iloc[0] == 0
    assert fit.converged and fit.llf == pytest.approx(sp.mmes("y ~ 1", "id", data=data).llf, abs=1e-5)


def test_several_starts_report_the_distinct_maxima():
    case = hard_problems.make(231)
    model = hard_problems.model_of(case)
    fit, again = (model.fit(case.dense.reml, starts=5) for _ in range(2))
    survey = fit.engineDiagnostics["starts"]
    assert survey == again.engineDiagnostics["starts"] and sum(found["starts"] for found in survey["maxima"]) == 5
    assert len(survey["maxima"]) > 1 and fit.llf == pytest.approx(survey["maxima"][0]["llf"], abs=1e-4)
    assert "5 starts found" in str(fit.summary())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"starts": 0}, "starts must be"),
        ({"starts": 2.5}, "starts must be"),
        ({"start": [1, 1]}, "start must be an earlier fit"),
        ({"starts": 2, "covPar": [1, 1]}, "covPar estimates nothing"),
        ({"starts": 2, "control": {"solve": {"method": "pcg"}}}, "pcg and sketch"),
        ({"control": {"solve": {"method": "pcg"}, "update": {"blendWeight": 1}}}, "pcg.*blendWeight"),
    ],
)
def test_impossible_searches_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        trials.model("id").fit(**options)


def test_a_slice_of_the_hard_problems():
    table = hard_problems.study(range(1, 60, 7))
    assert table["converged"].all() and set(table["outcome"]) <= {"best", "local"}
    assert (table["outcome"] == "best").sum() >= len(table) - 1 and table["boundary"].mean() >= 0.4
    assert table["error"].max() < 1e-6


def test_near_clones_reach_their_spike():
    """No other start finds it in these two. The witness is the best of ten dense optimisations."""
    assert set(hard_problems.study([324, 364])["outcome"]) == {"best"}


def series(seed, years=3, sites=4, lines=40):
    """Two factors, in years that share only four checks."""
    rng = np.random.default_rng(seed)
    loadings = np.column_stack([rng.uniform(0.7, 1.2, years * sites), rng.normal(0, 0.6, years * sites)])
    scores = rng.normal(size=(4 + years * lines, 2))
    frames = []
    for env, own in enumerate(loadings):
        ids = np.r_[:4, 4 + env // sites * lines + np.arange(lines)]
        genetic = scores[ids] @ own + rng.normal(0, 0.4, len(ids))
        frames += [pd.DataFrame({"env": env, "id": ids, "y": genetic + rng.normal(0, 0.5, len(ids))}) for _ in "ab"]
    return pd.concat(frames, ignore_index=True), loadings


@pytest.mark.parametrize(("seed", "years"), [(0, 3), (4, 4), (26, 5), (29, 5)])
def test_years_that_share_few_lines_reach_the_maximum_of_the_true_loadings(seed, years, monkeypatch):
    """The first climb of all but the first ends 2 to 14 lower, with a year the wrong way round."""
    monkeypatch.setattr(search, "SPARE", 0)
    data, loadings = series(seed, years)
    context = {"truth": np.linalg.qr(loadings.T)[1].T}  # rotated to a zero above the diagonal
    guided = sp.mmes(
        "y ~ C(env)", "vsm(fam(env, k=2, loadings=truth, specific=0.16), ism(id))", data=data, context=context
    )
    assert sp.mmes("y ~ C(env)", "vsm(fam(env, k=2), ism(id))", data=data).llf > guided.llf - 1e-4


def test_extra_starts_keep_their_budget(monkeypatch):
    model = sp.MixedModel.from_formula("y ~ C(env)", series(0)[0], "vsm(fam(env), ism(id))")
    default = model.fit().engineDiagnostics
    monkeypatch.setattr(search, "SPARE", 0)
    first = model.fit().engineDiagnostics["direct"]["likelihoodEvaluations"]
    assert default["starts"]["tried"] > 1
    assert first < default["direct"]["likelihoodEvaluations"] <= 4 * first


def test_a_dear_fit_starts_from_a_sample_of_the_lines(monkeypatch):
    rng = np.random.default_rng(0)
    markers = pd.DataFrame(rng.integers(0, 3, (150, 300)))
    values = (markers - 1).to_numpy() @ rng.normal(0, 0.3, 300)
    data = pd.DataFrame({"id": np.tile(range(150), 3), "y": np.tile(values, 3) + rng.normal(size=450)})
    model = sp.MixedModel.from_formula("y ~ 1", data, "vsm(ism(id), Gu=G)", context={"G": sp.A_mat(markers)})
    plain = model.fit()
    monkeypatch.setattr("sommerpy.optimize.estimate.WORTH_A_SAMPLE", 0)
    sampled = model.fit()
    assert sampled.llf == pytest.approx(plain.llf, abs=1e-6)
    assert sampled.history["LogLik"].iloc[0] > plain.history["LogLik"].iloc[0] + 10

    given = sp.mmes("y ~ 1", "vsm(ism(id), Gu=G, sigma2=3.0)", data=data, context={"G": sp.A_mat(markers)})
    monkeypatch.undo()
    assert given.history["LogLik"].iloc[0] == given.model.fit().history["LogLik"].iloc[0]


def test_schur_fits_a_model_whose_pilot_it_does_not_suit():
    """The pilot keeps the loadings of the first term, whose levels share residuals."""
    data = series(0, years=2, sites=3, lines=20)[0]
    data["rep"] = data.groupby(["env", "id"]).cumcount()
    data["stage"] = np.random.default_rng(0).choice(list("pqrs"), len(data))
    data["family"] = data["id"] // 3
    random = "vsm(fam(stage), ism(family)) + vsm(fam(env), ism(id))"
    model = sp.MixedModel.from_formula("y ~ C(env)", data, random, "vsm(dsm(env), ar1m(id), ism(rep))")
    fit = model.fit(control={"solve": {"blockSchur": "force"}})
    assert fit.converged and fit.llf == pytest.approx(model.fit(control={"formulation": "direct"}).llf, abs=1e-4)

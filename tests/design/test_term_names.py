"""A term is found by its name, its text in any spelling, its main variable or its position."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import trials

import sommerpy as sp

RANDOM = "env:col + vsm(dsm(env), ism(id), Gu=K, name='genetic')"
GENETIC = ["genetic", "vsm( dsm(env),ism(id), Gu = K )", 'vsm(dsm(env), ism(id), Gu=K, name="genetic")', "id", 1]
ONLY_THE_START = {"convergence": {"maxIters": 0}}


@cache
def fitted(random=RANDOM, rcov=None, fixed="y ~ env + x"):
    return trials.model(random, rcov, fixed).fit()


def test_a_name_is_shown_and_changes_no_number():
    named, plain = fitted(), fitted("env:col + vsm(dsm(env), ism(id), Gu=K)")
    for table in (named.varcomp, named.model.vcParams):
        assert table["term"].unique().tolist() == ["env:col", "genetic", "units"]
    assert list(named.blups) == ["env:col", "genetic"]
    assert "genetic" in str(named.summary()) and "vsm(dsm(env), ism(id), Gu=K)" in list(plain.blups)
    pd.testing.assert_frame_equal(named.varcomp.drop(columns="term"), plain.varcomp.drop(columns="term"))


@pytest.mark.parametrize("key", GENETIC)
def test_every_key_works_everywhere(key):
    fit = fitted()
    assert fit.blups[key].shape == (14, 5) and fit.covariance(key).shape == (5, 5)
    assert not fit.means("id", Dtable={key: (False, False)}).Dtable.loc["genetic", "include"]
    assert len(sp.selection_index(fit, {"a": 1.0}, term=key)) == 14

    known = fit.model.fit(covPar={"col : env": 0.3, key: np.diag([1.0, 2, 3, 4, 5]), -1: 0.9})
    np.testing.assert_allclose(known.varcomp["estimate"], [0.3, 1, 2, 3, 4, 5, 0.9])
    table = fit.model.vcParams.assign(value=[0.3, 1, 2, 3, 4, 5, 0.9])
    table["term"] = ["col:env", *[key] * 5, "units"]
    assert fit.model.fit(covPar=table[::-1]).llf == pytest.approx(known.llf)


@pytest.mark.parametrize("key", GENETIC[:-1])
def test_ties_take_any_key(key):
    vcc = pd.DataFrame({"parameter": [f"{key}:sigma2", "col:env: sigma2"], "group": 1, "scale": [3, 1]})
    fit = trials.model(RANDOM, vcc=vcc).fit()
    assert fit.covariance("genetic").iloc[0, 0] == pytest.approx(3 * fit.covariance(0).iloc[0, 0])


def test_fixed_terms_take_any_spelling_or_their_position():
    fit = fitted("id", fixed="y ~ env * I(x > 0)")
    assert fit.wald(terms=["I(x>0) : env", 1]).index.tolist() == ["env:I(x > 0)", "env"]
    assert fit.wald(terms=-1).index.tolist() == ["env:I(x > 0)"]


@pytest.mark.parametrize(
    ("random", "rcov", "key", "label"),
    [
        ("vsm(ism(id), Gu=K) + id", None, "id", "id"),
        ("vsm(ism(id), Gu=K) + env:id", None, "id", "vsm(ism(id), Gu=K)"),
        ("vsm(ism(id), Gu=K, name='id') + vsm(ism(id), name='own')", None, "id", "id"),
        ("vsm(ism(C(row)), name='rows')", None, "row", "rows"),
        ("vsm(dsm(rep), ism(env:col), name='strips')", None, "col:env", "strips"),
        ("vsm(ism(M), name='markers')", None, "M", "markers"),
        ("vsm(ism(overlay(id, dam)), name='gca')", None, "dam", "gca"),
        ("strm(direct=id, maternal=dam, name='animal')", None, "id", "animal"),
        ("strm(name=id, maternal=dam)", None, "dam", "strm(name=id, maternal=dam)"),
        ("covm(id, dam, name='animal')", None, "covm(id,dam)", "animal"),
        ("vsm(ism(id), name=NULL)", None, "id", "vsm(ism(id), name=NULL)"),
        ("vsm(ism(units), name='nugget')", "vsm(ar1m(row), ism(env:col))", "units", "nugget"),
        ("vsm(ism(id), Gu=K)", "vsm(dsm(env:rep), ism(id))", "id", "vsm(ism(id), Gu=K)"),
    ],
)
def test_which_term_a_key_finds(random, rcov, key, label):
    model = trials.model(random, rcov)
    table = model.vcParams
    fit = model.fit(covPar=table.assign(value=table["start"]))
    pd.testing.assert_frame_equal(fit.blups[key], dict(fit.blups)[label])


def test_the_residual_has_a_name_too():
    fit = fitted("id", "dsumm(vsm(ism(units), name='error'), by=env)")
    assert fit.varcomp["term"].unique().tolist() == ["id", "error"]
    for key in ("error", "units", "dsumm(vsm(ism(units)),by=env)"):
        pd.testing.assert_frame_equal(fit.covariance(key), fit.covariance(-1))
    with pytest.raises(ValueError, match="is the residual"):
        fit.blups["error"]


def test_an_ambiguous_or_unknown_key_lists_the_choices():
    fit = trials.model("vsm(ism(id), Gu=K, name='additive') + vsm(ism(id)) + env:col").fit(covPar=[1, 1, 1, 1])
    for ask in (fit.covariance, fit.blups.__getitem__, lambda key: fit.model.fit(covPar={key: 1})):
        with pytest.raises(ValueError, match=r"could be any of .*'additive', 'vsm\(ism\(id\)\)'"):
            ask("id")
        for key in ("aditive", "col", 4, None):
            with pytest.raises(ValueError, match=r"no term .* 'additive', 'vsm\(ism\(id\)\)', 'env:col', 'units'"):
                ask(key)
    assert "id" not in fit.blups and "additive" in fit.blups
    with pytest.raises(ValueError, match="gives additive twice"):
        fit.model.fit(covPar={"additive": 1, 0: 1, 1: 1, 2: 1, 3: 1})
    with pytest.raises(ValueError, match="lacks the term 'units'"):
        fit.model.fit(covPar={0: 1, 1: 1, 2: 1})


def test_a_label_that_is_both_fixed_and_random_needs_the_table():
    fit = fitted("vsm(dsm(env), ism(id), name='env')")
    with pytest.raises(ValueError, match="both a fixed and a random term"):
        fit.means("id", Dtable={"env": (False, False)})
    table = fit.means("id").Dtable
    table.loc[table["type"] == "random", ["include", "average"]] = False
    assert np.ptp(fit.means("id", Dtable=table).table["estimate"]) < 1e-12


@pytest.mark.parametrize(
    ("random", "rcov", "message"),
    [
        ("vsm(ism(id), name='a') + vsm(ism(dam), name='a')", None, "More than one term is called 'a'"),
        ("id + vsm(ism(dam), name='id')", None, "More than one term is called 'id'"),
        ("vsm(ism(id), name='units')", None, "More than one term is called 'units'"),
        ("id", "vsm(ism(units), name='id')", "More than one term is called 'id'"),
        ("vsm(ism(id), name='a') + vsm(ism(id), name='b')", None, "repeats"),
        ("env:col + col:env", None, "repeats"),
        ("vsm(ism(id), name=additive)", None, "text in quotes"),
        ("strm(id, dam, name=3)", None, "text in quotes"),
        ("vsm(ism(id), name=' ')", None, "blank"),
        ("strm(vsm(ism(id), name='direct'), dam)", None, "belongs to the whole term"),
    ],
)
def test_names_that_are_refused(random, rcov, message):
    with pytest.raises(ValueError, match=message):
        trials.model(random, rcov)


@pytest.mark.filterwarnings("ignore::sommerpy.ConvergenceWarning")
def test_an_earlier_fit_is_recognised_in_another_spelling():
    earlier = fitted("env:col + vsm(dsm(env), ism(id), Gu=K) + dam")
    model = trials.model(
        "col : env + vsm(dsm(env),ism(id),Gu=K,name='g') + vsm(ism(dam), name='m')", "vsm(ism(units), name='e')"
    )
    for fit in (model.fit(covPar=earlier), model.fit(start=earlier, control=ONLY_THE_START)):
        np.testing.assert_allclose(fit.varcomp["estimate"], earlier.varcomp["estimate"], atol=1e-12)
    with pytest.raises(ValueError, match=r"without the terms 'g'.*Gu=K"):
        trials.model("vsm(dsm(env), ism(id), Gu=ped, name='g')").fit(covPar=earlier)


@pytest.mark.parametrize("rcov", ["vsm(dsm({}), ism(units))", "dsumm(units, by={})"])
def test_the_cells_of_a_reordered_interaction_keep_their_variances(rcov):
    # Both factors have the levels 0 and 1, so the label 0:1 means another cell in the other order.
    data = trials.trial().assign(half=lambda frame: frame["col"] // 3)
    earlier = sp.mmes("y ~ env", "id", rcov.format("rep:half"), data)
    model = sp.MixedModel.from_formula("y ~ env", data, "id", rcov.format("half:rep"))
    carried = model.fit(covPar=earlier)
    np.testing.assert_allclose(np.diag(carried.covariance(-1)), np.diag(earlier.covariance(-1))[[0, 2, 1, 3]])
    assert carried.llf == pytest.approx(earlier.llf, abs=1e-8)
    assert model.fit(start=earlier).history["LogLik"].iloc[0] == pytest.approx(earlier.llf, abs=0.05)


def test_reciprocal_crosses_under_a_known_matrix_are_two_terms():
    cells = [f"{a}:{b}" for a in trials.LINES for b in trials.LINES]
    root = np.random.default_rng(0).normal(size=(len(cells), 300))
    context = {"S": sp.covariance(pd.DataFrame(root @ root.T / 300, cells, cells))}
    terms = ["vsm(ism(id:dam), Gu=S)", "vsm(ism(dam:id), Gu=S)"]
    earlier = sp.mmes("y ~ env", " + ".join(terms), data=trials.trial(), context=context, covPar=[1, 2, 3])
    random = "vsm(ism(dam:id), Gu=S, name='b') + vsm(ism(id:dam), Gu=S, name='a')"
    carried = sp.mmes("y ~ env", random, data=trials.trial(), context=context, covPar=earlier)
    assert carried.varcomp["estimate"].tolist() == [2, 1, 3]
    assert earlier.covariance(terms[1]).iloc[0, 0] == 2


def test_a_saved_fit_keeps_its_names(tmp_path):
    fitted().save(tmp_path / "named.fit")
    loaded = sp.load(tmp_path / "named.fit")
    pd.testing.assert_frame_equal(loaded.blups["genetic"], fitted().blups["id"])

import numpy as np
import pytest
import trials

import sommerpy as sp


@pytest.mark.parametrize(
    ("random", "message"),
    [
        ("env", "env lies wholly within the fixed effects"),
        ("id + vsm(ism(id))", "id"),
        ("env:plot", "cannot tell these parameters apart.*env:plot.*units"),
        ("vsm(fam(env, k=4), ism(id))", "fam"),
    ],
)
def test_confounded_terms_are_refused_by_name(random, message):
    with pytest.raises(ValueError, match=message):
        trials.model(random).fit()


def test_a_single_level_is_refused():
    with pytest.raises(ValueError, match="site"):
        sp.mmes("y ~ 1", "site", data=trials.trial().assign(site="here"))


def test_environments_without_common_lines_have_no_covariance():
    data = trials.trial().query("env < 'c'")
    with pytest.raises(ValueError, match=r"say nothing about 'covariance\[b,a\]'"):
        sp.mmes("y ~ env", "vsm(usm(env), ism(line))", data=data.assign(line=data["env"] + data["id"]))


@pytest.mark.parametrize(
    ("random", "rcov"),
    [("units", "vsm(ar1m(row), ism(env:col))"), ("env:plot", "vsm(ism(units), sigma2=0.5, fixedSigma2=True)")],
)
def test_one_record_for_each_level_is_valid_when_the_residual_differs(random, rcov):
    assert trials.model(random, rcov).fit().converged


def test_an_absorbed_level_is_left_out_with_a_warning():
    data = trials.trial()
    data["block"] = np.where(data["env"] == "a", 1, data["col"])
    with pytest.warns(sp.ModelWarning, match=r"absorb 'variance\[a\]'"):
        fit = sp.mmes("y ~ env", "vsm(dsm(env), ism(block))", data=data)
    assert fit.varcomp["status"].iloc[0] == "unestimable" and np.isnan(fit.varcomp["estimate"].iloc[0])

"""Means of nested designs, against averages of predictions over the cells that exist."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sommerpy as sp


def crossing(**levels):
    return pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)


def with_response(data):
    """Every column has effects, and the rows are in no order."""
    rng = np.random.default_rng(3)
    effects = sum(rng.normal(0, 3, len(data))[pd.factorize(data[name])[0]] for name in data)
    return data.assign(y=effects + rng.normal(size=len(data))).sample(frac=1, random_state=0)


def stepwise(values, data, by, *steps):
    """Average within the cells of all the factors, and then over one factor at a time, from the last."""
    names = [*by, *steps]
    means = values.groupby([data[name] for name in names]).mean()
    for count in reversed(range(len(by), len(names))):
        means = means.groupby(names[:count]).mean()
    return means


def assert_means(means, expected):
    assert means.table.index.tolist() == expected.index.tolist()
    assert_allclose(means.table["estimate"], expected)


def series():
    """Three sites, with unequal numbers of trials, of replicates in a trial and of blocks in a replicate."""
    data = crossing(site=list("ABC"), year=list("xyz"), rep=["r1", "r2", "r3"], block=["b1", "b2"], id=list("klmn"))
    data = data.query("not (site == 'A' and year == 'z') and (rep != 'r3' or year == 'x' != site != 'B')")
    data = data.query("block == 'b1' or rep != 'r2' or site == 'C'")
    env = data["site"] + data["year"]
    return with_response(data.assign(env=env, Rep=env + data["rep"], Block=env + data["rep"] + data["block"]))


def families():
    data = crossing(id=[f"g{i}" for i in range(9)], rep=["r1", "r2"])
    return with_response(data.assign(family=np.repeat(list("FFFFGGHHH"), 2)))


def related(ids):
    return sp.covariance(0.7 * np.eye(len(ids)) + 0.3, labels=ids)


@pytest.mark.parametrize(
    ("terms", "steps"),
    [
        ("env/rep", ["env", "rep"]),
        ("env:rep", ["env", "rep"]),
        ("env + Rep", ["env", "rep"]),
        ("Rep:env", ["env", "rep"]),
        ("env/rep/block", ["env", "rep", "block"]),
        ("Block + Rep + env", ["env", "rep", "block"]),
        ("env + Rep/block", ["env", "rep", "block"]),
        ("site + env/rep", ["site", "env", "rep"]),
        ("site/year/rep/block", ["site", "year", "rep", "block"]),
        ("site + year + env", ["env"]),
        ("site * year + site:year:rep", ["env", "rep"]),
    ],
)
def test_parents_are_weighted_equally(terms, steps):
    data = series()
    fit = sp.mmes(f"y ~ {terms} + id", data=data)
    assert_means(fit.means("id"), by_cells(fit, data, steps))


def by_cells(fit, data, steps):
    return stepwise(fit.fittedvalues, data, ["id"], *steps)


def test_each_link_of_a_chain_can_classify():
    data = series()
    fit = sp.mmes("y ~ site + env/rep + id", data=data)
    assert_means(fit.means("site"), stepwise(data["y"], data, ["site"], "env", "rep"))
    assert_means(fit.means("env"), stepwise(data["y"], data, ["env"], "rep"))
    assert_means(fit.means("site:env"), stepwise(data["y"], data, ["site", "env"], "rep"))
    counts = data.groupby(["env", "rep"]).size()
    variances = (1 / counts).groupby("env").mean() / counts.groupby("env").size()
    assert_allclose(fit.means("env").table["std_error"] ** 2, fit.varcomp["estimate"].item() * variances)
    chosen = data[data["env"].isin(["Ax", "Cx", "Cy"])]
    expected = stepwise(fit.fittedvalues, chosen, ["id"], "site", "env", "rep")
    assert_means(fit.means("id", levels={"env": ["Ax", "Cx", "Cy"]}), expected)
    expected = stepwise(fit.fittedvalues, data[data["site"] == "A"], ["id"], "env", "rep")
    assert_means(fit.means("id", levels={"site": "A"}), expected)


def test_the_result_says_what_it_found():
    means = sp.mmes("y ~ site + year + env/rep + id", data=series()).means("id")
    assert means.nesting == {"env": ("site", "year"), "rep": ("env",)}
    assert "env is nested in site and year." in repr(means) and "rep is nested in env" in means._repr_html_()
    marked = sp.mmes("y ~ `<b>` + id", data=families().rename(columns={"family": "<b>"})).means("id")
    assert "<b>" not in marked._repr_html_()


def test_a_random_term_sways_the_weights_only_if_it_enters():
    data = series()
    fit = sp.mmes("y ~ env", "id + site:id", data=data, covPar=[1, 1, 1])
    assert_means(fit.means("site:id"), stepwise(fit.fittedvalues, data, ["site", "id"], "env"))
    assert_means(fit.means("env:id"), stepwise(fit.fittedvalues, data, ["env", "id"]))
    assert_means(fit.means("id", Dtable={"site:id": (True, True)}), by_cells(fit, data, ["site", "env"]))
    assert fit.means("id").nesting == {}


@pytest.mark.parametrize("term", ["env:rep", "env:Rep", "Rep"])
def test_random_replicates_that_do_not_exist_add_no_error(term):
    data = series()
    fit = sp.mmes("y ~ env", term, data=data, covPar=[2.0, 1.0])
    means = fit.means("env", Dtable={term: (True, True)})
    assert_means(means, stepwise(fit.fittedvalues, data, ["env"], "rep"))
    assert_allclose(means.vcov, fit.means(means.D).vcov)


@pytest.mark.parametrize(
    ("fixed", "random"),
    [
        ("family + id", None),
        ("family/id", None),
        ("family", "id"),
        ("family", "family:id"),
        ("family", "vsm(dsm(family), ism(id))"),
        ("1", "family + id"),
        ("1", "family + family:id"),
        ("I(family == 'F')", "id"),
    ],
)
def test_a_line_is_in_its_own_family(fixed, random):
    data = families()
    fit = sp.mmes(f"y ~ rep + {fixed}", random, data=data)
    assert_means(fit.means("id"), stepwise(fit.fittedvalues, data, ["id"]))
    assert_means(fit.means("family:id"), stepwise(fit.fittedvalues, data, ["family", "id"]))
    assert fit.means("id", levels={"family": "G"}).table.index.tolist() == ["g4", "g5"]
    with pytest.raises(ValueError, match="nested=False"):
        fit.means("id", levels={"family": "G", "id": "g0"})


def test_nesting_can_be_switched_off():
    fit = sp.mmes("y ~ 0 + family", "id", data=families())
    assert_means(fit.means("id", nested=False), fit.params.mean() + fit.blups[0]["effect"])
    means = fit.means("id", levels={"family": "G", "id": "g0"}, nested=False)
    assert_allclose(means.table["estimate"], fit.predict(pd.DataFrame({"family": ["G"], "id": "g0"})))


def test_a_line_without_a_record_is_placed_by_its_row_or_else_anywhere():
    data = families()
    data.loc[data["id"] == "g8", "y"] = np.nan
    K = related([*data["id"].unique(), "new"])
    fit = sp.mmes("y ~ 0 + family", "vsm(ism(id), Gu=K)", data=data, covPar=[1, 1], context={"K": K})
    beta, u = fit.params.to_numpy(), fit.blups[0]["effect"]
    means = fit.means("id", levels={"id": ["new", "g8", "g0"]})
    assert_means(means, u[["new", "g8", "g0"]] + [beta.mean(), beta[2], beta[0]])
    assert_allclose(fit.means("family:id", levels={"id": "new"}).table["estimate"], beta + u["new"])


@pytest.mark.parametrize(
    ("fixed", "random", "by"),
    [
        ("check", "vsm(atm(kind, levs='new'), ism(id))", "id"),
        ("kind + id", None, "id"),
        ("check", "vsm(ism(cbind(flag)), ism(id))", "id"),
        ("flag", "id", "id"),
        ("check + entry", None, "entry"),
        ("check", "entry", "entry"),
        ("check", "gappy", "gappy"),
    ],
)
def test_augmented_designs(fixed, random, by):
    checks = crossing(block=list("abc"), id=["A", "B"]).assign(kind="check", flag=0)
    new = pd.DataFrame({"block": list("abc") * 3, "id": list("qrstuvwxy"), "kind": "new", "flag": 1})
    data = with_response(pd.concat([checks, new], ignore_index=True))
    is_new = data["flag"] == 1
    data = data.assign(check=data["id"].mask(is_new, "new"), entry=data["id"].where(is_new, "check"))
    data["gappy"] = data["id"].where(is_new)
    covPar = [2.0, 1.0] if random else None
    fit = sp.mmes(f"y ~ block + {fixed}", random, data=data, covPar=covPar, naMethodRandom="include")
    everywhere = data.drop(columns="block").merge(pd.DataFrame({"block": list("abc")}), how="cross")
    assert_means(fit.means(by), stepwise(fit.predict(everywhere), everywhere, [by]))


@pytest.mark.parametrize("terms", ["kind/(source * dose)", "kind + source * dose", "source * dose", "source:dose"])
def test_a_factorial_with_a_control(terms):
    treated = crossing(source=["s1", "s2"], dose=["d1", "d2", "d3"], block=list("abc")).assign(kind="treated")
    control = pd.DataFrame({"source": "none", "dose": "d0", "block": list("abc"), "kind": "control"})
    data = with_response(pd.concat([treated, control], ignore_index=True))
    fit = sp.mmes(f"y ~ block + {terms}", data=data)
    for by in (["source"], ["dose"], ["source", "dose"]):
        assert_means(fit.means(by), stepwise(data["y"], data, by))
    assert_means(fit.means("block"), stepwise(fit.fittedvalues, data, ["block"], "kind"))


def incomplete():
    return with_response(crossing(env=list("ABC"), id=list("klmn"), rep=[1, 2]).query("not (env == 'A' and id == 'k')"))


@pytest.mark.parametrize(
    ("terms", "by"), [("env * id", "id"), ("env * id", "env"), ("env:id", "id"), ("env:id", "env"), ("env/id", "id")]
)
def test_a_gap_in_a_crossed_table_stays_a_gap(terms, by):
    with pytest.warns(sp.ModelWarning, match="1 of the . means are NaN: 'not estimable"):
        means = sp.mmes(f"y ~ {terms}", data=incomplete()).means(by)
    assert means.nesting == {} and means.table["reason"].notna().tolist()[0]


@pytest.mark.parametrize("random", ["id + env:id", "env:id", "vsm(dsm(env), ism(id))"])
def test_a_random_line_is_averaged_where_it_was_not_grown(random):
    fit = sp.mmes("y ~ env", random, data=incomplete())
    for by in ("id", "env:id"):
        assert_allclose(fit.means(by).table, fit.means(by, nested=False).table)


def test_a_disconnected_design_is_not_estimable():
    data = with_response(crossing(env=list("ABCD"), id=list("klmn")).query("(env < 'C') == (id < 'm')"))
    with pytest.warns(sp.ModelWarning, match="4 of the 4 means are NaN"):
        sp.mmes("y ~ env + id", data=data).means("id")


def test_relatives_predict_a_line_in_the_environments_that_it_was_not_in():
    data = families().rename(columns={"family": "env"})
    context = {"K": related(data["id"].unique())}
    fit = sp.mmes("y ~ env", "vsm(usm(env), ism(id), Gu=K)", data=data, covPar=[np.eye(3) + 1, 1], context=context)
    assert_allclose(fit.means("env:id").table, fit.means("env:id", nested=False).table)


def test_a_line_keeps_its_kind_beside_correlated_environments():
    data = families()
    random = "vsm(atm(family, levs='F'), usm(rep), ism(id), Gu=K)"
    context = {"K": related(data["id"].unique())}
    fit = sp.mmes("y ~ family", random, data=data, covPar=[np.eye(2) + 1, 1], context=context)
    assert_means(fit.means("id"), stepwise(fit.fittedvalues, data, ["id"]))


def test_a_single_plot_does_not_bring_its_row_or_block_into_a_mean():
    data = crossing(row=range(4), col=range(6))
    data = with_response(data.assign(id=range(24), block=data["col"] // 2, family=np.arange(24) % 5))
    model = "y ~ C(col) + C(family)", "vsm(ism(id), Gu=K) + row + block", "vsm(ar1m(row), ar1m(col))"
    fit = sp.mmes(*model, data, covPar=[1, 1, 1, [1, 0.3, 0.3]], context={"K": related(range(24))})
    assert fit.means("id").nesting == {"id": ("family",)}


def test_no_table_of_all_combinations_is_formed():
    line = np.arange(40_000) // 2
    data = with_response(pd.DataFrame({"id": line, "family": line // 3, "trial": line // 300}))
    fit = sp.mmes("y ~ C(trial)", "family:id", data=data, covPar=[1, 1])
    expected = stepwise(fit.fittedvalues, data, ["trial", "family", "id"])
    assert_means(fit.means("trial:family:id"), expected)


def test_a_first_stage_may_have_unequal_blocks():
    data = series()
    stages = sp.two_stage(data, "env", "id", {"fixed": "y ~ rep/block + id"}, {"fixed": "y ~ env", "random": "id"})
    expected = stepwise(stages.first["Ax"].fittedvalues, data[data["env"] == "Ax"], ["id"], "rep", "block")
    assert_allclose(stages.means.query("env == 'Ax'")["y"], expected)

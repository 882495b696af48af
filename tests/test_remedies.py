"""Each message that offers a remedy, followed by that remedy. Slips and pasted arguments have tests of their own."""

import io
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import trials
from statsmodels.genmod import families
from trials import LINES

import sommerpy as sp
from sommerpy.breeding import common
from sommerpy.engines import iterative
from sommerpy.inference import diagnostics

DATA = trials.trial()
rng = np.random.default_rng(3)
DATA["count"] = rng.poisson(np.exp(DATA["y"] / 4 - 2))
DATA["successes"] = rng.binomial(8, 0.4, len(DATA))
DATA["n"] = 8
DATA["share"] = DATA["successes"] / 8
DATA["rate"] = DATA["count"] / DATA["w"]
DATA["far"] = DATA["row"] ** 8
DATA["when"] = pd.Timestamp("2024-05-01") + pd.to_timedelta(DATA["row"], "D")
MARKERS = pd.DataFrame(rng.integers(0, 3, (14, 40)), LINES).add_prefix("m")
TETRAPLOID = pd.DataFrame(rng.integers(0, 5, (14, 40)), LINES)
A = sp.A_mat(MARKERS).to_frame() + 0.05 * np.eye(14)
TRIPLETS = A.stack().reset_index()
PEDIGREE = pd.DataFrame({"id": ["c", "d", "e"], "sire": ["a", "a", "c"], "dam": ["b", "b", "d"]})
FIELD = "vsm(ar1m(col), ar1m(row))"
PCG = {"solve": {"method": "pcg"}}


def fit(fixed="y ~ env", random="id", rcov=None, data=DATA, context=None, **options):
    return sp.mmes(fixed, random, rcov, data, context=trials.context() | (context or {}), **options)


def with_matrix(matrix):
    return fit(random="vsm(ism(id), Gu=A)", context={"A": matrix})


def stages(first):
    data = DATA.assign(line=DATA["id"].str[1:].astype(int))
    return sp.two_stage(data, "env", "line", {"fixed": first}, {"fixed": "y ~ env", "random": "line"})


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


# The words of the message, and the arguments of `fit` that draw it and that follow it.
MODELS = [
    ("reset_index()", {"data": DATA.set_index("env")}, {"data": DATA.set_index("env").reset_index()}),
    (".to_numpy()", {"weights": DATA["w"].rename(str)}, {"weights": DATA["w"].rename(str).to_numpy()}),
    ("For a vector, use weights", {"W": DATA["w"].to_numpy()}, {"weights": DATA["w"].to_numpy()}),
    ("offset(-log(x))", {"fixed": "y ~ env - offset(log(w))"}, {"fixed": "y ~ env + offset(-log(w))"}),
    ("I(2 * x)", {"fixed": "y ~ 2:x"}, {"fixed": "y ~ I(2 * x)"}),
    ("Treatment('b')", {"fixed": "y ~ C(env, 'b')"}, {"fixed": "y ~ C(env, Treatment('b'))"}),
    ("Write C(when)", {"fixed": "y ~ when"}, {"fixed": "y ~ C(when)"}),
    ("Write id", {"random": "(1 | id)"}, {"random": "id"}),
    ("vsm(usm(cbind(1, x)), ism(id))", {"random": "(x | id)"}, {"random": "vsm(usm(cbind(1, x)), ism(id))"}),
    ("Write env + env:col", {"random": "env/col"}, {"fixed": "y ~ 1", "random": "env + env:col"}),
    ("Write ism(id)", {"random": "vsm(id)"}, {"random": "vsm(ism(id))"}),
    ("vsm(usm(env))", {"random": "usm(env)"}, {"fixed": "y ~ 1", "random": "vsm(usm(env), ism(id))"}),
    ("Write fam(x, k)", {"random": "vsm(fa(env, 1), ism(id))"}, {"random": "vsm(fam(env, 1), ism(id))"}),
    ("Write atm(x, levs)", {"random": "vsm(at(env, 'a'), ism(id))"}, {"random": "vsm(atm(env, 'a'), ism(id))"}),
    ("as in vsm(atm(site", {"random": "at(env, 'a'):id"}, {"random": "vsm(atm(env, 'a'), ism(id))"}),
    ("Write spl2Dc(x, y)", {"random": "spl2Da(col, row)"}, {"random": "spl2Dc(col, row)"}),
    ("Write dsumm(term, by)", {"rcov": "dsum(units, env)"}, {"rcov": "dsumm(units, env)"}),
    ("Write K =", {"random": "vsm(ism(id), Gu=A_mat(M))"}, {"random": "vsm(ism(id), Gu=K)"}),
    ("ism(units) as the last", {"rcov": "vsm(ism(units), dsm(env))"}, {"rcov": "vsm(dsm(env), ism(units))"}),
    ("end with ism(units)", {"rcov": "vsm(dsm(env), ism(id))"}, {"rcov": "vsm(dsm(env), ism(units))"}),
    ("Add the factor that", {"rcov": "vsm(usm(env), ism(id))"}, {"rcov": "vsm(usm(env), ism(id:rep))"}),
    ("as in ism(record)", {"rcov": FIELD}, {"rcov": "vsm(ar1m(col), ar1m(row), ism(env))"}),
    ("put dsm(trial) in front", {"rcov": FIELD}, {"rcov": "vsm(dsm(env), ar1m(col), ar1m(row))"}),
    ("use dsumm", {"rcov": FIELD}, {"rcov": f"dsumm({FIELD}, by=env)"}),
    ("move this structure to random", {"rcov": FIELD}, {"random": FIELD, "rcov": "units"}),
    ("pass random='~ id'", {"fixed": "y ~ env + (1 | id)", "random": None}, {"random": "~ id"}),
    ("I(a + b)", {"fixed": "y + x ~ env"}, {"fixed": "I(y + x) ~ env"}),
    ("use leg(x, n)", {"random": "vsm(usm(cbind(1, n)), ism(id))"}, {"random": "vsm(usm(leg(x, 1)), ism(id))"}),
    ("metricm(far)", {"random": "vsm(ar1m(far), ism(id))"}, {"random": "vsm(metricm(far), ism(id))"}),
    ("vsm(ism(leg(x, 1)), ism(group))", {"random": "leg(x, 1):cbind(x)"}, {"random": "vsm(ism(leg(x, 1)), ism(id))"}),
    (
        'Add variance="heterogeneous"',
        {"random": "vsm(csm(rep, values=c(1, 2)), ism(id))"},
        {"random": "vsm(csm(rep, values=c(1, 2), variance='heterogeneous'), ism(id))"},
    ),
    (
        "labels=",
        {"random": "covm(vsm(ism(id), name='own'), vsm(ism(dam)))"},
        {"random": "covm(vsm(ism(id)), vsm(ism(dam)), labels=c('own', 'dam'))"},
    ),
    (
        "Use strm",
        {"random": "covm(vsm(dsm(rep), ism(id)), vsm(dsm(rep), ism(dam)))"},
        {"random": "strm(vsm(dsm(rep), ism(id)), vsm(dsm(rep), ism(dam)))"},
    ),
    (
        "pass dispersion=2",
        {"rcov": "vsm(ism(units), sigma2=2, fixedSigma2=True)", "dispersion": 1},
        {"rcov": "vsm(ism(units), sigma2=2, fixedSigma2=True)", "dispersion": 2},
    ),
    ("Use reml=True", {"reml": False, "control": PCG}, {"reml": True, "control": PCG}),
    (
        "control={'solve': {'method': 'pcg'}}",
        {"random": "vsm(csm(env), ism(id))", "control": {"formulation": "sketch"}},
        {"random": "vsm(csm(env), ism(id))", "control": PCG},
    ),
    (
        "family=sm.families.Binomial()",
        {"fixed": "binm(successes, trials=n) ~ env"},
        {"fixed": "binm(successes, trials=n) ~ env", "family": families.Binomial()},
    ),
    (
        "binm(successes, trials=n)",
        {"fixed": "successes ~ env", "family": families.Binomial()},
        {"fixed": "binm(successes, trials=n) ~ env", "family": families.Binomial()},
    ),
    (
        "trials as weights=",
        {"fixed": "share ~ env", "family": families.Binomial()},
        {"fixed": "share ~ env", "family": families.Binomial(), "weights": "n"},
    ),
    (
        "Tweedie(var_power=1.5)",
        {"fixed": "rate ~ env", "family": families.Gamma(families.links.Log())},
        {"fixed": "rate ~ env", "family": families.Tweedie(var_power=1.5)},
    ),
    (
        "dispersion='estimated'",
        {"fixed": "rate ~ env", "family": families.Poisson()},
        {"fixed": "rate ~ env", "family": families.Poisson(), "dispersion": "estimated"},
    ),
    (
        "Raise working.maxit",
        {
            "fixed": "count ~ env",
            "family": families.Poisson(),
            "control": {"working": {"maxit": 1}},
            "integration": "pql",
        },
        {
            "fixed": "count ~ env",
            "family": families.Poisson(),
            "control": {"working": {"maxit": 50}},
            "integration": "pql",
        },
    ),
]


def unfinished():
    with warnings.catch_warnings(action="ignore"):
        return fit(random="id + env:id", control={"convergence": {"maxIters": 1}})


def counts(**options):
    return fit("count ~ env", family=families.Poisson(), **options)


def by_environment():
    return fit(random="vsm(dsm(env), ism(id), Gu=G)")


def reduced_rank():
    return fit(random="vsm(rrm(env, k=1), ism(id))")


# The words of the message, the call that draws it, and the call that follows it.
CALLS = [
    (
        "start=fit",
        lambda: fit(random="id + env:id", control={"convergence": {"maxIters": 1}}),
        lambda: fit(random="id + env:id", start=unfinished()),
    ),
    (
        "with start=",
        lambda: fit(
            random="vsm(dsm(env), ism(id))", covPar=fit(random="vsm(dsm(env), ism(id))", data=DATA[DATA["env"] > "a"])
        ),
        lambda: fit(
            random="vsm(dsm(env), ism(id))", start=fit(random="vsm(dsm(env), ism(id))", data=DATA[DATA["env"] > "a"])
        ),
    ),
    ("Write covariance(M)", lambda: with_matrix(A), lambda: with_matrix(sp.covariance(A))),
    (
        "covariance(M, labels=ids)",
        lambda: with_matrix(sp.covariance(A.to_numpy())),
        lambda: with_matrix(sp.covariance(A.to_numpy(), labels=LINES)),
    ),
    ("precision(M)", lambda: with_matrix(TRIPLETS), lambda: with_matrix(sp.precision(TRIPLETS))),
    (
        "reset_index()",
        lambda: sp.pedigree(PEDIGREE.set_index("id")),
        lambda: sp.pedigree(PEDIGREE.set_index("id").reset_index()),
    ),
    (
        "header=None",
        lambda: sp.pedigree(csv("c,a,b\nd,a,b\ne,c,d")),
        lambda: sp.pedigree(csv("c,a,b\nd,a,b\ne,c,d", header=None)),
    ),
    ("ploidy=", lambda: sp.A_mat(TETRAPLOID), lambda: sp.A_mat(TETRAPLOID, ploidy=4)),
    ("ploidy=", lambda: sp.D_mat(TETRAPLOID), lambda: with_matrix(sp.D_mat(TETRAPLOID, ploidy=4))),
    ("ploidy=", lambda: sp.E_mat(TETRAPLOID), lambda: with_matrix(sp.E_mat(TETRAPLOID, ploidy=4))),
    ("Add 1 to a -1/0/1", lambda: sp.grm_matrix(MARKERS - 1), lambda: sp.grm_matrix(MARKERS)),
    ("State coding=", lambda: sp.A_mat(MARKERS // 2), lambda: sp.A_mat(MARKERS // 2, coding="binary")),
    (
        "Raise blend",
        lambda: with_matrix(sp.H_mat(trials.context()["ped"], sp.A_mat(MARKERS.iloc[:, :6]), blend=0, tune=False)),
        lambda: with_matrix(sp.H_mat(trials.context()["ped"], sp.A_mat(MARKERS.iloc[:, :6]), blend=0.05, tune=False)),
    ),
    (
        "reml=False",
        lambda: sp.anova(fit(), fit("y ~ env + x")),
        lambda: sp.anova(fit(reml=False), fit("y ~ env + x", reml=False)),
    ),
    (
        "same reml=",
        lambda: sp.anova(fit(), fit(random="id + col", reml=False)),
        lambda: sp.anova(fit(), fit(random="id + col")),
    ),
    ("exact engine", lambda: sp.anova(fit(control=PCG), fit(random=None)), lambda: sp.anova(fit(), fit(random=None))),
    (
        "wald() or f_test()",
        lambda: sp.anova(counts(integration="pql"), counts(integration="pql")),
        lambda: (counts(integration="pql").wald(), counts(integration="pql").f_test(np.eye(5)[1:])),
    ),
    (
        "use 'satterthwaite'",
        lambda: fit(reml=False).wald(denDF="kr"),
        lambda: fit(reml=False).wald(denDF="satterthwaite"),
    ),
    (
        'scale="response"',
        lambda: counts().means("env", marginal=True),
        lambda: counts().means("env", scale="response", marginal=True),
    ),
    (
        'method="regression"',
        lambda: reduced_rank().scores(method="bartlett"),
        lambda: reduced_rank().scores(method="regression"),
    ),
    ("levels={'x': [1, 2]}", lambda: fit("y ~ x").means("x"), lambda: fit("y ~ x").means("x", levels={"x": [1, 2]})),
    (
        "row='row', column='col', data=frame",
        lambda: fit().plot.variogram(),
        lambda: fit().plot.variogram(row="row", column="col", data=DATA, by="env"),
    ),
    (
        "by=['trial', 'trait']",
        lambda: fit("y ~ 1").plot.variogram(row="row", column="col", data=DATA, by="rep"),
        lambda: fit("y ~ 1").plot.variogram(row="row", column="col", data=DATA, by=["env", "rep"]),
    ),
    (
        "center() or scale()",
        lambda: fit("y ~ I(x - x.mean())").predict(DATA[:5]),
        lambda: fit("y ~ center(x)").predict(DATA[:5]),
    ),
    (
        "transformed response",
        lambda: sp.cross_validate(counts()),
        lambda: sp.cross_validate(fit("log(count + 1) ~ env")),
    ),
    ("in by=", lambda: sp.cross_validate(fit(), "id"), lambda: sp.cross_validate(fit(), by="id")),
    (
        "in term=",
        lambda: sp.marker_effects(fit(random="vsm(ism(id), Gu=G) + vsm(ism(dam), Gu=G)")),
        lambda: sp.marker_effects(fit(random="vsm(ism(id), Gu=G) + vsm(ism(dam), Gu=G)"), term="dam"),
    ),
    (
        "in coordinate=",
        lambda: sp.gwas(by_environment(), MARKERS),
        lambda: (
            sp.gwas(by_environment(), MARKERS, coordinate="a"),
            sp.gwas(by_environment(), MARKERS, coordinate=["a", "b"]),
        ),
    ),
    (
        "in markers=",
        lambda: sp.marker_effects(with_matrix(sp.covariance(A))),
        lambda: sp.marker_effects(with_matrix(sp.covariance(A)), markers=MARKERS),
    ),
    ("C(line)", lambda: stages("y ~ line"), lambda: stages("y ~ C(line)")),
    (
        'errors="warn"',
        lambda: sp.fit_many(["y ~ env", "z ~ env"], "id", data=DATA),
        lambda: pytest.warns(sp.ModelWarning, sp.fit_many, ["y ~ env", "z ~ env"], "id", data=DATA, errors="warn"),
    ),
]


def follow(words, mistake, remedy):
    """The mistake draws these words, in an error or a warning, and the remedy neither."""
    with warnings.catch_warnings(action="error", category=sp.ModelWarning):
        with pytest.raises((ValueError, sp.ModelWarning), match=re.escape(words)):
            mistake()
        remedy()


@pytest.mark.parametrize(("words", "mistake", "remedy"), MODELS, ids=[row[0] for row in MODELS])
def test_remedies_for_a_model(words, mistake, remedy):
    follow(words, lambda: fit(**mistake), lambda: fit(**remedy))


@pytest.mark.parametrize(("words", "mistake", "remedy"), CALLS, ids=[row[0] for row in CALLS])
def test_remedies_for_a_call(words, mistake, remedy):
    follow(words, mistake, remedy)


@pytest.mark.parametrize("job", [sp.cross_validate, lambda fit: fit.VarU["id"], lambda fit: fit.diagnostics()])
def test_an_iterative_fit_past_a_limit_is_evaluated_exactly(job, monkeypatch):
    monkeypatch.setattr(common, "MOST_PEV", 5)
    monkeypatch.setattr(iterative, "MOST_PEV", 5)
    monkeypatch.setattr(diagnostics, "MOST_RECORDS_ITERATIVE", 5)
    rough = fit(control=PCG)
    exact = rough.model.fit(covPar=rough)
    follow("covPar=fit", lambda: job(rough), lambda: job(exact))
    assert exact.aic == pytest.approx(fit().aic, abs=0.5)  # the Monte Carlo error of the variances

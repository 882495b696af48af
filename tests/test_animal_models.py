"""Models with several traits, each in one call: against covariances built by hand, and those that were simulated."""

from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.polynomial import legendre
from numpy.testing import assert_allclose
from scipy import linalg, optimize
from statsmodels.genmod import families

import sommerpy as sp

TRAITS = ["weight", "gain"]
GENETIC = np.array([[1.0, 0.5, -0.25], [0.5, 1.5, 0.1], [-0.25, 0.1, 0.5]])
RESIDUAL = np.array([[2.0, 0.6], [0.6, 1.0]])
MATERNAL = "strm(direct=vsm(usm(trait), ism(id)), maternal=vsm(atm(trait, 'weight'), ism(dam)), Gu=A)"
PAIRED = "vsm(usm(trait), ism(record))"


def herd(size, covariance, rng, generations=4):
    """A pedigree, and its breeding values by gene flow. Parents come from either half of the generation before."""
    root = linalg.cholesky(covariance)
    values = [rng.normal(size=(size, len(root))) @ root]
    parents = [np.zeros((size, 2), dtype=int)]
    for born in range(generations - 1):
        pairs = np.c_[rng.integers(size // 10, size=size), size // 2 + rng.integers(size // 4, size=size)]
        values.append(values[-1][pairs].mean(axis=1) + rng.normal(size=(size, len(root))) @ root / np.sqrt(2))
        parents.append(pairs + born * size + 1)
    animals = pd.DataFrame(np.vstack(parents), columns=["sire", "dam"]).assign(id=np.arange(generations * size) + 1)
    return animals[["id", "sire", "dam"]], np.vstack(values)


@cache
def calves(size):
    rng = np.random.default_rng(3)
    animals, values = herd(size, GENETIC, rng)
    wide = animals[size:].copy()
    wide[TRAITS] = values[size:, :2] + rng.multivariate_normal([10, 5], RESIDUAL, len(wide))
    wide["weight"] += values[wide["dam"] - 1, 2]
    return sp.stackTraits(wide, TRAITS).sample(frac=0.9, random_state=0), sp.pedigree(animals)


def maternal_fit(size, random=MATERNAL, **options):
    data, A = calves(size)
    return sp.MixedModel.from_formula("value ~ trait", data, random, PAIRED, context={"A": A}).fit(**options)


def maternal_covariance(data, A, genetic=GENETIC):
    """Of each record with each other, as the sum over their direct and maternal effects."""
    trait = data["trait"].cat.codes.to_numpy()
    K = A.submatrix(A.labels)
    effects = [(trait, data["id"], np.ones(len(data))), (np.full(len(data), 2), data["dam"], trait == 0)]
    return sum(
        genetic[np.ix_(a, b)] * K.loc[i, j].to_numpy() * np.outer(u, v) for a, i, u in effects for b, j, v in effects
    )


def paired_covariance(data, residual):
    trait = data["trait"].cat.codes.to_numpy()
    return residual[np.ix_(trait, trait)] * np.equal.outer(*[data["record"].to_numpy()] * 2)


def assert_recovered(fit, term, truth):
    """Of some 50 estimates, none should miss by 3.5 errors, and the errors are small enough for that to tell."""
    errors = fit.covariance_se(term).to_numpy()
    deviations = np.sqrt(truth.diagonal())
    assert (np.abs(fit.covariance(term).to_numpy() - truth) < 3.5 * errors).all()
    assert (errors < 0.3 * np.outer(deviations, deviations)).all()


def test_a_maternal_effect_on_one_trait_has_the_textbook_likelihood_and_predictions():
    data, A = calves(40)
    fit = maternal_fit(40, covPar=[GENETIC, RESIDUAL])
    G = maternal_covariance(data, A)
    V = G + paired_covariance(data, RESIDUAL)
    X = np.c_[np.ones(len(data)), data["trait"] == "gain"]
    y = data["value"].to_numpy()
    assert list(fit.blups[0].columns) == ["direct:weight", "direct:gain", "maternal:weight"]
    assert fit.llf == pytest.approx(textbook.log_likelihood(y, X, V), abs=1e-8)
    assert_allclose(fit.predict(data), X @ fit.params + G @ textbook.projection(V, X) @ y, atol=1e-8)


def test_a_maternal_effect_on_one_trait_is_recovered():
    fit = maternal_fit(1200)
    assert fit.converged and len(fit.varcomp) == 9
    assert_recovered(fit, 0, GENETIC)
    assert_recovered(fit, -1, RESIDUAL)


def test_the_other_trait_needs_no_dam():
    data, A = calves(40)
    gaps = data.assign(dam=data["dam"].where(data["trait"] == "weight"))
    fit = sp.mmes("value ~ trait", MATERNAL, PAIRED, data=gaps, covPar=[GENETIC, RESIDUAL])
    whole = maternal_fit(40, covPar=[GENETIC, RESIDUAL])
    assert fit.nobs == len(data) and fit.llf == pytest.approx(whole.llf)
    assert_allclose(fit.predict(gaps), whole.predict(data))


def test_a_new_calf_of_a_known_dam_has_her_effect_and_its_own_prior():
    data, _ = calves(40)
    fit = sp.mmes("value ~ trait", MATERNAL.replace(", Gu=A", ""), PAIRED, data=data, covPar=[GENETIC, RESIDUAL])
    dam = data["dam"].iloc[0]
    new = pd.DataFrame({"id": 9999, "dam": dam, "trait": TRAITS})
    mean = fit.params.iloc[0]
    assert_allclose(fit.predict(new), [mean + fit.blups[0].loc[dam, "maternal:weight"], mean + fit.params.iloc[1]])
    error = fit.get_prediction(new).se_mean.iloc[1]
    assert error**2 == pytest.approx(GENETIC[1, 1] + fit.cov_params().to_numpy().sum())


@pytest.mark.parametrize(
    "factor, options, count",
    [
        ("usm", "", 10),
        ("usm", ", product=TRUE", 5),
        ("usm", ", zero=[('t1:gain', 't2:weight'), ('t1:weight', 't2:gain')]", 8),
        ("usm", ", cov=dsm", 4),
        ("dsm", "", 4),
    ],
)
def test_the_parameters_of_two_traits_in_both_parts(factor, options, count):
    data, _ = calves(40)
    random = f"strm(vsm({factor}(trait), ism(id)), vsm({factor}(trait), ism(dam)){options})"
    model = sp.MixedModel.from_formula("value ~ trait", data, random)
    assert model.vcParams["free"].sum() == count + 1
    assert list(model.design.random[0].structure.coordinates()) == ["t1:weight", "t1:gain", "t2:weight", "t2:gain"]


def test_the_heritabilities_of_direct_and_maternal_effects():
    """In the base population a calf and its dam are related by ½."""
    fit = maternal_fit(40, covPar=[GENETIC, RESIDUAL])
    total = GENETIC[0, 0] + GENETIC[2, 2] + GENETIC[0, 2] + RESIDUAL[0, 0]
    assert_allclose(fit.heritability(0)["estimate"], [1.0 / total, 1.5 / 2.5, 0.5 / total])


# Test days

CURVES = np.kron([[1.0, 0.6], [0.6, 1.2]], [[2.0, 0.3, -0.1], [0.3, 0.6, 0.0], [-0.1, 0.0, 0.3]])
CURVES[np.diag_indices(6)] += [0.0, 0.1, 0.0, 0.3, 0.0, 0.1]  # so that it is no Kronecker product
TEST_DAY = "vsm(usm(trait:leg(day, 2, range=c(5, 305))), ism(id), Gu=A)"


def polynomials(day):
    return legendre.legvander((np.asarray(day) - 155) / 150, 2) * np.sqrt([0.5, 1.5, 2.5])


def lactations(size):
    rng = np.random.default_rng(4)
    animals, values = herd(size, CURVES, rng, generations=2)
    wide = pd.DataFrame({"id": np.repeat(animals["id"][size:].to_numpy(), 8)})
    wide["day"] = np.tile(10 + 37 * np.arange(8), size) + rng.integers(30, size=len(wide))
    curves = np.einsum("ij,itj->it", polynomials(wide["day"]), values[wide["id"] - 1].reshape(-1, 2, 3))
    wide[["milk", "fat"]] = curves + rng.multivariate_normal([25, 9], RESIDUAL, len(wide)) - wide[["day"]].values / 50
    return sp.stackTraits(wide, ["milk", "fat"]).sample(frac=0.9, random_state=0), sp.pedigree(animals)


def test_a_test_day_model_has_the_textbook_likelihood():
    data, A = lactations(20)
    fit = sp.mmes("value ~ 0 + trait + trait:day", TEST_DAY, PAIRED, data=data, covPar=[CURVES, RESIDUAL])
    traits = np.eye(2)[data["trait"].cat.codes]
    S = np.einsum("it,ij->itj", traits, polynomials(data["day"])).reshape(-1, 6)
    V = S @ CURVES @ S.T * A.submatrix(A.labels).loc[data["id"], data["id"]].to_numpy()
    V += paired_covariance(data, RESIDUAL)
    X = np.c_[traits, traits * data[["day"]].to_numpy()]
    assert fit.llf == pytest.approx(textbook.log_likelihood(data["value"].to_numpy(), X, V), abs=1e-8)
    common_mean = sp.mmes("value ~ 1", TEST_DAY, PAIRED, data=data, covPar=fit)
    with pytest.warns(sp.ModelWarning, match="has no level protein"):
        predicted = common_mean.predict(data[:2].assign(trait=["protein", "fat"]))
    assert predicted.isna().tolist() == [True, False]


def test_a_test_day_model_is_recovered():
    data, A = lactations(500)
    fit = sp.mmes("value ~ 0 + trait + trait:day", TEST_DAY, PAIRED, data=data)
    assert fit.converged and fit.covariance(0).index[4] == "fat:leg1"
    assert_recovered(fit, 0, CURVES)
    assert_recovered(fit, -1, RESIDUAL)


# Zeros


def three_traits(correlations, count=50):
    """Each record has b, and either a or c."""
    rng = np.random.default_rng(1)
    wide = pd.DataFrame(rng.multivariate_normal(np.zeros(3), correlations, count) * [1, 30, 0.2], columns=list("abc"))
    wide.loc[::2, "a"] = np.nan
    wide.loc[1::2, "c"] = np.nan
    return sp.stackTraits(wide, list("abc")).dropna()


def greatest_likelihood(data, matrix, start):
    X = textbook.indicators(data["trait"])
    units = np.outer([1, 30, 0.2], [1, 30, 0.2])

    y = data["value"].to_numpy()
    cells = np.ix_(*[data["trait"].cat.codes] * 2)
    is_paired = paired_covariance(data, np.ones((3, 3)))

    def deviance(x):
        return -textbook.log_likelihood(y, X, (matrix(x) * units)[cells] * is_paired)

    return -optimize.minimize(deviance, start).fun


def any_matrix(x):
    L = np.zeros((3, 3))
    L[np.tril_indices(3)] = x
    return L @ L.T


def with_a_zero(x):
    return any_matrix(np.insert(x, 3, 0.0))


def chain(r):
    return r ** np.abs(np.subtract.outer(range(3), range(3)))


@pytest.mark.parametrize("r", [0.4, 0.9])
def test_a_zero_is_the_best_among_the_semidefinite_matrices(r):
    """At 0.9 the two correlations that are left cannot both be had."""
    data = three_traits(chain(r))
    fit = sp.mmes("value ~ 0 + trait", rcov="vsm(usm(trait, zero=[('c', 'a')]), ism(record))", data=data)
    K = fit.covariance(-1)
    assert fit.converged and K.loc["a", "c"] == 0 and np.linalg.eigvalsh(fit.correlation(-1))[0] > 0
    assert fit.varcomp.set_index("parameter").loc["covariance[c,a]", "status"] == "fixed"
    assert fit.llf == pytest.approx(greatest_likelihood(data, with_a_zero, [1, 0, 1, 0, 1.0]), abs=1e-4)


@pytest.mark.parametrize("structure", ["usm(trait)", "corgm(trait, variance='heterogeneous')"])
@pytest.mark.parametrize("r", [0.4, 0.9, 0.995])
def test_traits_that_never_meet_leave_the_other_covariances_free(structure, r, tmp_path):
    data = three_traits(chain(r))
    with pytest.warns(sp.ModelWarning, match=r"No record has both levels of 'covariance\[c,a\]'"):
        fit = sp.mmes("value ~ 0 + trait", rcov=f"vsm({structure}, ism(record))", data=data)
    assert fit.converged and fit.varcomp["status"].value_counts().to_dict() == {"free": 5, "unestimable": 1}
    assert fit.df_modelwc == 8 and np.isnan(fit.covariance_se(-1).loc["a", "c"])
    assert np.isnan(fit.correlation_se(-1).loc["a", "c"]) and fit.correlation_se(-1).loc["a", "b"] > 0
    assert (fit.covariance(-1).loc["a", "c"] == 0) == (r == 0.4)
    assert fit.llf == pytest.approx(greatest_likelihood(data, any_matrix, [1, 0, 1, 0, 0, 1.0]), abs=1e-5)
    fit.save(tmp_path / "a.fit")
    pd.testing.assert_frame_equal(sp.load(tmp_path / "a.fit").covariance_se(-1), fit.covariance_se(-1))


def test_traits_of_either_sex_have_a_genetic_covariance_only():
    data, A = calves(40)
    data = data[data["id"] % 2 == data["trait"].cat.codes]
    random = "vsm(usm(trait), ism(id), Gu=A)"
    with pytest.warns(sp.ModelWarning, match="No record has both"):
        fit = sp.mmes("value ~ trait", random, PAIRED, data=data)
    independent = sp.mmes("value ~ trait", random, "vsm(dsm(trait), ism(units))", data=data)
    assert_allclose(fit.covariance(0), independent.covariance(0), rtol=1e-4)
    assert_allclose(fit.covariance_se(0), independent.covariance_se(0), rtol=1e-3)
    assert fit.aic == pytest.approx(independent.aic)


def test_a_genetic_zero_is_tested_and_carried_to_other_records(tmp_path):
    zero = MATERNAL.replace("Gu=A", "Gu=A, zero=c('maternal:weight', 'direct:gain')")
    fit = maternal_fit(120, zero)
    assert fit.covariance(0).iloc[2, 1] == 0
    assert sp.anova(fit, maternal_fit(120))["ChiDf"].iloc[1] == 1
    fit.save(tmp_path / "a.fit")
    assert_allclose(maternal_fit(40, zero, covPar=sp.load(tmp_path / "a.fit")).covariance(0), fit.covariance(0))
    with pytest.raises(ValueError, match="holds it at 0"):
        maternal_fit(40, zero, covPar=[GENETIC, RESIDUAL])


def test_two_binary_traits_that_never_meet_have_independent_residuals():
    data, _ = calves(100)
    data = data[data["id"] % 2 == data["trait"].cat.codes]
    data = data.assign(value=1.0 * (data["value"] > data.groupby("trait")["value"].transform("median")))
    family = sp.familym("trait", dict.fromkeys(TRAITS, families.Binomial(families.links.Probit())))
    model = partial(sp.mmes, "value ~ trait", "vsm(usm(trait), ism(sire))", data=data, family=family)
    with pytest.warns(sp.ModelWarning, match="No record has both"):
        fit = model(rcov=PAIRED)
    assert_allclose(fit.covariance(0), model(rcov="vsm(dsm(trait), ism(units))").covariance(0), rtol=1e-3)


def test_under_a_fixed_variance_the_error_asks_for_the_zero():
    model = partial(sp.mmes, "value ~ trait", data=three_traits(chain(0.4)))
    rcov = "vsm(usm(trait{}), ism(record), sigma2=1, fixedSigma2=TRUE)"
    with pytest.raises(ValueError, match="never meet, list them in its zero"):
        model(rcov=rcov.format(""))
    assert model(rcov=rcov.format(", zero=c('a', 'c')")).converged


def test_a_zero_may_name_a_trait_that_a_section_lacks():
    data = three_traits(chain(0.4), 120)
    data = data.assign(site=data["record"] // 2 % 2).query("site == 0 or trait != 'c'")
    rcov = "vsm(usm(trait, zero=[('a', 'c')]), ism(record))"
    fit = sp.mmes("value ~ C(site):trait", rcov=f"dsumm({rcov}, by=site)", data=data)
    for site, own in data.groupby("site"):
        alone = sp.mmes("value ~ trait", rcov=rcov, data=own)
        assert_allclose(fit.covariance(-1).loc[site, site], alone.covariance(-1), rtol=1e-3)
    with pytest.raises(ValueError, match="zero must list pairs"):
        sp.mmes("value ~ trait", rcov=rcov.replace("'c'", "'d'"), data=data)

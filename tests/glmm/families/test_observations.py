"""What a family says of its records, and the responses that it refuses."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.genmod import families
from statsmodels.genmod.families import Binomial, Gaussian, NegativeBinomial, Poisson, links

import sommerpy as sp
from sommerpy.glmm.families import Observations

pytestmark = pytest.mark.filterwarnings("ignore:The .* link function", "ignore::sommerpy.ModelWarning")
GRADES = ["poor", "fair", "good"]


def bound(family, y, estimate_alpha=False, options=None, **columns):
    model = sp.MixedModel.from_formula("y ~ 1", pd.DataFrame({"y": y} | columns), family=family, **options or {})
    return Observations.of(model.design, model.family, estimate_alpha)


def test_gaps_start_from_the_shares_of_the_classes():
    records = bound(sp.Ordinal(), [9, 1, 3, 3, 7, 7], options={"weights": "a"}, a=[2, 1, 1, 2, 1, 3])
    assert [(p.name, p.kind, p.fixed) for p in records.parameters] == [
        ("gap[3]", "exp", False),
        ("gap[7]", "exp", False),
    ]
    assert_allclose(records.values, np.diff(stats.norm.ppf([0.1, 0.4, 0.8])))
    moved = records.at([0.5, 2.0])
    assert moved.family.thresholds == (0, 0.5, 2.5) and moved.family == sp.Ordinal()
    assert moved.values.tolist() == [0.5, 2.0] and records.given.thresholds == ()
    assert Observations.of(records.sources[0].design, moved.family).values.tolist() == [0.5, 2.0]


def test_a_categorical_keeps_its_order_and_its_names():
    y = pd.Categorical(["good", "poor", "fair", "good"], GRADES, ordered=True)
    records = bound(sp.Ordinal("logit"), y).at([1.5])
    eta = np.array([-1.0, 0, 1, 40])
    table = records.parts[0].probabilities(eta, np.ones(4))
    assert list(records.parts[0].classes) == GRADES and records.parameters[0].name == "gap[fair]"
    assert_allclose(table.cumsum(axis=1), stats.logistic.cdf(np.array([0, 1.5, np.inf]) - eta[:, None]))
    assert_allclose(records.expected(eta), table @ [0, 1, 2])
    assert records.ends.tolist() == [1, -1, 0, 1]


def test_two_classes_are_a_binomial():
    y, mean = [0, 1, 1], np.array([0.3, -2, 4])
    for name, link in [("probit", links.Probit()), ("logit", links.Logit()), ("cloglog", links.LogLog())]:
        scores = bound(sp.Ordinal(name), y)
        assert scores.parameters == ()
        assert_allclose(scores.tilted(mean, 2.0, 1.0), bound(Binomial(link), y).tilted(mean, 2.0, 1.0), rtol=1e-8)


def test_alpha_is_held_unless_it_is_asked_for():
    family = NegativeBinomial(alpha=0.4)
    (held,), (free,) = (bound(family, [0, 3, 9], asked).parameters for asked in (False, True))
    assert (held.fixed, held.start, free.fixed, free.lower, free.upper) == (True, 0.4, False, 1e-5, 1e4)
    assert bound(family, [0, 3, 9], True).at([2.0]).family.alpha == 2 and family.alpha == 0.4


class OwnLink(links.Link):
    def __call__(self, p):
        return -np.log(p)

    def inverse(self, z):
        return np.exp(-z)

    def deriv(self, p):
        return -1 / p


class OwnPoisson(Poisson):
    pass


def altered():
    family = Poisson()
    family.variance = families.varfuncs.mu_squared
    return family


@pytest.mark.parametrize(
    "family, ends",
    [
        (Binomial(), [-1, 0, 1]),
        (Binomial(links.LogLog()), [-1, 0, 1]),
        (Binomial(links.Log()), [-1, 0, 0]),
        (Binomial(links.LogC()), [0, 0, -1]),
        (Binomial(links.Identity()), [0, 0, 0]),
        (Poisson(), [-1, 0, 0]),
        (Poisson(links.Sqrt()), [0, 0, 0]),
        (NegativeBinomial(links.InversePower(), alpha=1), [1, 0, 0]),
        (Poisson(OwnLink(), check_link=False), [1, 0, 0]),
        (families.Tweedie(var_power=1.5), [-1, 0, 0]),
    ],
)
def test_ends_follow_the_link(family, ends):
    assert bound(family, [0, 0.5, 1]).ends.tolist() == ends


@pytest.mark.parametrize(
    "family, options, expected",
    [
        (Poisson(), {}, True),
        (Poisson(), {"dispersion": 1}, True),
        (Gaussian(links.Log()), {"dispersion": 2}, True),
        (sp.Ordinal(), {}, True),
        (Poisson(), {"dispersion": 2}, False),
        (Binomial(links.Probit()), {"dispersion": "estimated"}, False),
        (Poisson(), {"W": np.eye(3) + 0.2}, False),
        (families.Tweedie(var_power=1.5), {}, False),
        (OwnPoisson(), {}, False),
        (altered(), {}, False),
        (Poisson(OwnLink(), check_link=False), {}, False),
    ],
)
def test_which_models_have_a_likelihood(family, options, expected):
    assert bound(family, [0, 1, 1], options=options).has_likelihood is expected


def test_a_subclass_keeps_the_dispersion_of_its_parent():
    assert bound(OwnPoisson(), [0, 1, 1]).sources[0].design.arguments["dispersion"] == 1


@pytest.mark.parametrize("family, expected", [(sp.Censored("c"), 4), (families.Gamma(), 0.25), (Poisson(), 1)])
def test_the_first_dispersion_is_in_the_familys_own_units(family, expected):
    assert bound(family, [2, 6], c=[0, 1]).first_dispersion().tolist() == [expected] * 2


def test_only_single_trials_are_liabilities():
    probit, logit = (
        bound(Binomial(link), [0, 1, 1, 0.5], options={"weights": "n"}, n=[1, 1, 3, 2])
        for link in (links.Probit(), links.Logit())
    )
    assert probit.is_liability.tolist() == probit.is_score.tolist() == logit.is_score.tolist() == [1, 1, 0, 0]
    assert not logit.is_liability.any() and probit.prior.tolist() == [1, 1, 3, 2]
    assert_allclose([probit.liability_variance, logit.liability_variance], [[1] * 4, [np.pi**2 / 3] * 4])


@pytest.mark.parametrize("flags", [[0, 1, 0], [0.0, 1.0, 0.0], [False, True, False]])
@pytest.mark.parametrize("dtype", [None, object, "category", "boolean", "bool[pyarrow]"])
def test_flags_of_any_type(flags, dtype):
    flags = pd.Series(flags).astype(dtype) if dtype else flags
    assert bound(sp.Censored(right="alive"), [1.0, 2, 3], alive=flags).ends.tolist() == [0, 1, 0]


def test_a_row_without_a_response_needs_no_flag():
    records = bound(sp.Censored(left="low"), [np.nan, 1, 2, 3], low=pd.array([None, True, False, False], "boolean"))
    assert records.ends.tolist() == [-1, 0, 0]


def test_a_censored_record_has_the_probability_beyond_its_bound():
    records = bound(sp.Censored("low", "high"), [1.0, 2, 3], low=[1, 0, 0], high=[0, 0, 1])
    eta = np.full(3, 1.5)
    F = stats.norm.cdf([1, 2, 3], 1.5, 2)
    assert_allclose(records.distribution(eta, 4.0), [[0, F[1], F[2]], [F[0], F[1], 1]])
    draws = records.draw(np.tile(eta[:, None], 20_000), 4.0, np.random.default_rng(0))
    assert (draws[0].min(), draws[2].max()) == (1, 3)
    assert_allclose([(draws[0] == 1).mean(), (draws[1] < 2).mean(), (draws[2] < 3).mean()], F, atol=0.015)


MEMBERS = {"weight": Gaussian(), 7: sp.Ordinal(), "ticks": NegativeBinomial(alpha=0.5), "life": sp.Censored(right="c")}


def stacked():
    y = [2.5, 3.1, 0.2, 1, 2, 4, 0, 3, 8, 5.5, 6.0, 4.1]
    data = pd.DataFrame({"y": y, "trait": np.repeat(["weight", "7", "ticks", "life"], 3), "c": [None] * 9 + [0, 1, 0]})
    return data.sample(frac=1, random_state=1)


def test_each_trait_of_a_mixed_family_is_as_it_is_alone():
    data = stacked()
    records = pickle.loads(pickle.dumps(bound(sp.familym("trait", MEMBERS), estimate_alpha=True, **data)))
    assert [p.name for p in records.parameters] == ["7: gap[2]", "ticks: alpha"]
    records = records.at([0.8, 0.3])
    assert records.family.families[7].thresholds == (0, 0.8) and records.family.families["ticks"].alpha == 0.3

    eta, variance, dispersion = np.random.default_rng(0).uniform(0.5, 2, (3, 12))
    for number, (label, family) in enumerate(records.family.families.items()):
        rows = (data["trait"] == str(label)).to_numpy()
        alone = bound(family, **data[rows])
        assert_array_equal(records.traits == number, rows)
        for answer in (
            lambda o, at: o.tilted(eta[at], variance[at], dispersion[at]),
            lambda o, at: o.distribution(eta[at], 1.0),
            lambda o, at: [o.expected(eta[at], dispersion[at]), o.variance(eta[at], dispersion[at])],
            lambda o, at: [o.start(), o.ends, o.is_liability, o.is_score, o.liability_variance],
        ):
            assert_allclose(np.array(answer(records, slice(None)))[:, rows], answer(alone, rows), rtol=1e-12)


def mixed(**changes):
    return lambda: sp.familym("trait", {k: v for k, v in (MEMBERS | changes).items() if v is not None})


@pytest.mark.parametrize(
    "family, columns, message",
    [
        (sp.Ordinal, {"y": pd.Categorical(["poor", "good"], GRADES, ordered=True)}, "has the class 'fair'"),
        (sp.Ordinal, {"y": [2, 2, 2]}, "2 in every record"),
        (sp.Ordinal, {"y": [1, 2.5, 3]}, r"2.5 in 1 rows \(1\).* whole numbers"),
        (sp.Ordinal, {"y": GRADES}, "no order"),
        (sp.Ordinal, {"y": range(300)}, "300 classes"),
        (lambda: sp.Ordinal("logitt"), {}, "Did you mean 'logit'"),
        (lambda: sp.Ordinal(links.Logit()), {}, "must be one of"),
        (lambda: sp.Ordinal, {}, r"not the class Ordinal. Call it"),
        (sp.Censored, {}, "needs left or right"),
        (lambda: sp.Censored(right=3.3), {}, "must name a column"),
        (lambda: sp.Censored(right="alife"), {"y": [1, 2], "alive": [0, 1]}, "'alive'"),
        (lambda: sp.Censored("a", "b"), {"y": [1, 2], "a": [0, 1], "b": [0, 1]}, r"both sides in 1 rows \(1\)"),
        (lambda: sp.Censored("a"), {"y": [1, 2], "a": [0, None]}, "'a' is missing in 1 rows"),
        (lambda: sp.Censored("a"), {"y": [1, 2], "a": [1, 2]}, "True or False.* such as 2"),
        (lambda: sp.Censored("a"), {"y": [1, 2], "a": ["no", "yes"]}, "True or False.* such as 'no'"),
        (lambda: sp.Censored("a"), {"y": [1, 2], "a": True}, "Every record of y is censored"),
        (mixed(ticks=None), None, "no family for 'ticks'"),
        (mixed(ticks=None, Ticks=Poisson()), None, "spell these alike"),
        (mixed(milk=Gaussian()), None, "a family for 'milk'"),
        (mixed(**{"7": Poisson()}), None, "repeat"),
        (mixed(ticks=Poisson), None, "'ticks' must be an instance.* the class Poisson"),
        (mixed(ticks=sp.familym("a", {1: Poisson()})), None, "another familym"),
        (mixed(weight=Binomial()), None, "y of the trait 'weight' has values"),
        (lambda: sp.familym("trait", [Poisson()]), None, "a dict"),
        (lambda: sp.familym("t", {1: sp.Ordinal(), 2: Poisson()}), {"y": [3, 3, 0, 1], "t": [1, 1, 2, 2]}, "'1' is 3"),
        (
            lambda: sp.familym("t", {1: sp.Ordinal(), 2: Poisson()}),
            {"y": pd.Categorical(GRADES * 2, GRADES, ordered=True), "t": [1, 1, 1, 2, 2, 2]},
            "only Ordinal takes",
        ),
    ],
)
def test_refusals(family, columns, message):
    with pytest.raises(ValueError, match=message):
        bound(family(), **stacked() if columns is None else columns or {"y": [1, 2]})


@pytest.mark.parametrize("family, message", [(sp.Ordinal, "no dispersion"), (mixed(), "cannot go with familym")])
def test_a_dispersion_that_means_nothing_is_refused(family, message):
    with pytest.raises(ValueError, match=message):
        bound(family(), options={"dispersion": "estimated"}, **stacked())

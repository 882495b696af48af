"""Every family against the distributions of scipy.stats, and its tilted moments against scipy's quadrature."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from statsmodels.genmod import families
from statsmodels.genmod.families import links

import sommerpy as sp
from sommerpy.glmm.families import Observations

pytestmark = pytest.mark.filterwarnings("error", "ignore:The .* link function", "ignore::sommerpy.ModelWarning")

CUTS = np.array([-np.inf, 0.0, 0.7, 2.0, np.inf])
PHI = 0.3


def bound(family, y, weights=1.0, **columns):
    data = pd.DataFrame({"y": y, "a": weights} | columns)
    model = sp.MixedModel.from_formula("y ~ 1", data, family=family, weights="a")
    return Observations.of(model.design, model.family)


class Case:
    """`law(mu, a)` is the distribution of y, or for a count of a·y."""

    def __init__(self, family, law, y, weights, support=(-np.inf, np.inf)):
        self.family, self.law, self.support = family, law, support
        self.y, self.a = np.array(y, dtype=float), np.array(weights, dtype=float)
        self.is_count = isinstance(family, families.Binomial | families.Poisson | families.NegativeBinomial)
        self.dispersion = 1.0 if self.is_count else PHI

    def records(self):
        return bound(self.family, self.y, self.a)

    def log_density(self, eta, i):
        law, arguments = self.law(self.family.link.inverse(eta), self.a[i])
        if self.is_count:
            return law.logpmf(round(self.a[i] * self.y[i]), *arguments)
        return law.logpdf(self.y[i], *arguments)


class ScoreCase(Case):
    def __init__(self, link, law):
        super().__init__(sp.Ordinal(link), law, [0, 1, 2, 3, 1, 3], [1, 1, 1, 1, 3, 2])
        self.dispersion = 1.0

    def records(self):
        return super().records().at(np.diff(CUTS[1:-1]))

    def log_density(self, eta, i):
        lower, upper = CUTS[int(self.y[i])] - eta, CUTS[int(self.y[i]) + 1] - eta
        mass = np.where(lower > 0, self.law.sf(lower) - self.law.sf(upper), self.law.cdf(upper) - self.law.cdf(lower))
        return self.a[i] * np.log(mass)


def binomial(link, support=(-np.inf, np.inf)):
    y, trials = [0, 1, 0.3, 0, 1], [1, 1, 10, 50, 4]
    return Case(families.Binomial(link), lambda mu, a: (stats.binom, (a, mu)), y, trials, support)


def counts(family, law, support=(-np.inf, np.inf)):
    return Case(family, law, [0, 1, 7, 2.5, 0], [1, 1, 1, 2, 3], support)


def sizes(family, law, support=(-np.inf, np.inf)):
    return Case(family, law, [0.4, 1.1, 3], [1, 2.5, 9], support)


def poisson(mu, a):
    return stats.poisson, (a * mu,)


def clumped(mu, a):
    return stats.nbinom, (a / 0.6, 1 / (1 + 0.6 * mu))


def gamma(mu, a):
    return stats.gamma, (a / PHI, 0, mu * PHI / a)


def wald(mu, a):
    return stats.invgauss, (mu * PHI / a, 0, a / PHI)


def normal(mu, a):
    return stats.norm, (mu, np.sqrt(PHI / a))


POSITIVE, NEGATIVE = (0, np.inf), (-np.inf, 0)
CASES = {
    "logit": binomial(links.Logit()),
    "probit": binomial(links.Probit()),
    "cloglog": binomial(links.CLogLog()),
    "loglog": binomial(links.LogLog()),
    "cauchy": binomial(links.Cauchy()),
    "log binomial": binomial(links.Log(), NEGATIVE),
    "logc binomial": binomial(links.LogC(), NEGATIVE),
    "identity binomial": binomial(links.Identity(), (0, 1)),
    "poisson": counts(families.Poisson(), poisson),
    "sqrt poisson": counts(families.Poisson(links.Sqrt()), poisson, POSITIVE),
    "identity poisson": counts(families.Poisson(links.Identity()), poisson, POSITIVE),
    "negative binomial": counts(families.NegativeBinomial(alpha=0.6), clumped),
    "canonical": counts(families.NegativeBinomial(links.NegativeBinomial(0.6), alpha=0.6), clumped, NEGATIVE),
    "gamma": sizes(families.Gamma(links.Log()), gamma),
    "reciprocal gamma": sizes(families.Gamma(), gamma, POSITIVE),
    "identity gamma": sizes(families.Gamma(links.Identity()), gamma, POSITIVE),
    "inverse gaussian": sizes(families.InverseGaussian(), wald, POSITIVE),
    "log inverse gaussian": sizes(families.InverseGaussian(links.Log()), wald),
    "log gaussian": Case(families.Gaussian(links.Log()), normal, [-0.3, 1.1, 3], [1, 2.5, 9]),
    "ordinal probit": ScoreCase("probit", stats.norm),
    "ordinal logit": ScoreCase("logit", stats.logistic),
    "ordinal cloglog": ScoreCase("cloglog", stats.gumbel_l),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def by_quad(log_density, mean, variance, points):
    """log Z, its slope and its curvature, from the integrals between the points."""
    points = np.unique(points)

    def log_product(eta):
        with np.errstate(all="ignore"):
            return np.fmax(log_density(eta), -np.inf) - (eta - mean) ** 2 / (2 * variance)

    heights = log_product(points)
    peak, mode = heights.max(), points[heights.argmax()]

    def moments(share):
        eta = points[:-1] + share * np.diff(points)
        return (eta - mode) ** np.arange(3)[:, None] @ (np.exp(log_product(eta) - peak) * np.diff(points))

    mass, first, second = integrate.quad_vec(moments, 0, 1, epsrel=1e-10, limit=12)[0]
    spread = second / mass - (first / mass) ** 2
    log_mass = peak + np.log(mass / np.sqrt(2 * np.pi * variance))
    return log_mass, (mode + first / mass - mean) / variance, (1 - spread / variance) / variance


def assert_tilted(found, expected, variance, tolerance=2e-8):
    """In the units of the cavity."""
    units = np.array([1, np.sqrt(variance), variance])
    assert_allclose(np.array(found) * units, np.array(expected) * units, rtol=tolerance, atol=tolerance)


@each_case
@pytest.mark.parametrize("sd, away", [(0.1, 0.5), (0.7, -1.5), (4.0, 0.6)])
def test_tilted_is_the_integral(case, sd, away):
    records = case.records()
    mean = records.start() + away * sd
    found = np.array(records.tilted(mean, np.full(len(mean), sd**2), np.full(len(mean), case.dispersion)))
    near_edge = np.geomspace(1e-12, 1, 40)
    for i, centre in enumerate(mean):
        points = np.r_[centre + sd * np.linspace(-12, 12, 400), near_edge, -near_edge, 1 - near_edge]
        expected = by_quad(lambda eta, i=i: case.log_density(eta, i), centre, sd**2, points.clip(*case.support))
        assert_tilted(found[:, i], expected, sd**2)


@each_case
def test_without_variance_it_is_the_log_density_and_its_derivatives(case):
    records = case.records()
    eta = 0.9 * records.start()
    found = np.array(records.tilted(eta, np.zeros(len(eta)), case.dispersion))
    for i, at in enumerate(eta):
        h = 1e-3 * min(1, at - case.support[0], case.support[1] - at)
        values = case.log_density(at + h * np.arange(-2, 3), i)
        slope = values @ [1, -8, 0, 8, -1] / (12 * h)
        curvature = values @ [1, -16, 30, -16, 1] / (12 * h**2)
        assert_allclose(found[:2, i], [values[2], slope], rtol=1e-8, atol=1e-9)
        assert_allclose(found[2, i], curvature, rtol=1e-6, atol=1e-12 / h**2)  # the rounding of the witness


@each_case
def test_it_is_smooth_as_the_variance_vanishes(case):
    """The series and the quadrature lie on one polynomial."""
    records = case.records()
    eta = 0.9 * records.start()
    room = np.minimum(1, np.minimum(eta - case.support[0], case.support[1] - eta))
    unit = 1 / (np.abs(records.tilted(eta, 0.0, case.dispersion).curvature) + room**-2)
    shares = np.r_[0, np.geomspace(1e-9, 1e-3, 25)]
    found = [records.tilted(eta, share * unit, case.dispersion) * unit ** np.c_[[0, 0.5, 1]] for share in shares]
    found = np.reshape(found, (len(shares), -1))
    basis = np.vander(1e3 * shares, 5)
    assert_allclose(basis @ np.linalg.lstsq(basis, found)[0], found, atol=2e-7)


@each_case
def test_draws_and_the_distribution_function_follow_the_density(case):
    records = case.records()
    eta = 0.9 * records.start()
    draws = records.draw(np.tile(eta[:, None], 20_000), case.dispersion, np.random.default_rng(1))
    below, at_most = records.distribution(eta, case.dispersion)
    assert_allclose((draws < case.y[:, None]).mean(axis=1), below, atol=0.015)
    assert_allclose((draws <= case.y[:, None]).mean(axis=1), at_most, atol=0.015)

    is_score = isinstance(case, ScoreCase)
    variance = records.variance(eta, case.dispersion) * (case.a if is_score else 1)  # one of the identical records
    assert_allclose((draws.mean(axis=1) - records.expected(eta, case.dispersion)) / np.sqrt(variance), 0, atol=0.03)
    assert_allclose(draws.var(axis=1), variance, rtol=0.08)

    density = np.exp([case.log_density(at, i) / (case.a[i] if is_score else 1) for i, at in enumerate(eta)])
    if is_score or case.is_count:
        assert_allclose(at_most - below, density, rtol=1e-9)
    else:
        law, arguments = case.law(case.family.link.inverse(eta), case.a)
        assert_allclose([below, at_most], [law.cdf(case.y, *arguments)] * 2, rtol=1e-9)


def log_poisson(count):
    return lambda eta: count * eta - np.exp(eta) - special.gammaln(count + 1)


@pytest.mark.parametrize(
    "family, y, log_density, knee, mean, variance",
    [
        (families.Poisson(), 1e6, log_poisson(1e6), np.log(1e6), 9.0, 4.0),
        (families.Poisson(), 1e6, log_poisson(1e6), np.log(1e6), 13.8, 1e-6),
        (families.Poisson(), 0, log_poisson(0), 0, 2.0, 1e5),
        (families.Poisson(), 0, log_poisson(0), 0, 800.0, 100.0),
        (families.Poisson(), 3, log_poisson(3), 1, -40.0, 0.5),
        (families.Poisson(), 40, log_poisson(40), 3.7, 30.0, 1e5 / 40),
        (families.Binomial(), 1, special.log_expit, 0, -3.0, 15.0),
        (families.Binomial(), 1, special.log_expit, 0, 25.0, 200.0),
        (families.Binomial(), 1, special.log_expit, 0, -300.0, 200.0),
        (families.Binomial(), 1, special.log_expit, 0, 500.0, 4e5),
    ],
)
def test_hard_cavities(family, y, log_density, knee, mean, variance):
    found = np.array(bound(family, [y, int(y == 0)]).tilted(np.full(2, mean), variance, 1.0))[:, 0]
    steps = np.geomspace(1e-4, 100, 150)
    points = np.r_[mean + np.sqrt(variance) * np.linspace(-30, 30, 400), knee + steps, knee - steps]
    assert_tilted(found, by_quad(log_density, mean, variance, points), variance)


@pytest.mark.parametrize("unit", [1e-20, 1e12])
@pytest.mark.parametrize("link, power", [(links.Identity(), 1), (links.InversePower(), -1), (links.Log(), 0)])
def test_the_units_of_the_response_do_not_matter(link, power, unit):
    y, mean, variance = np.array([0.5, 1, 3]), np.array([0.7, 2, 1]), np.array([0, 0.3, 20])
    plain = bound(families.Gamma(link), y).tilted(mean, variance, PHI)
    scale = unit**power
    moved = mean * scale if power else mean + np.log(unit)
    found = bound(families.Gamma(link), unit * y).tilted(moved, variance * scale**2, PHI)
    assert_allclose([found[0] + np.log(unit), found[1] * scale, found[2] * scale**2], plain, rtol=1e-8)


def test_outside_the_support_the_density_is_zero():
    found = bound(families.Gamma(), [1.0, 2.0]).tilted(np.array([-1.0, -1.0]), np.array([0, 1e-3]), PHI)
    assert found.log_mass[0] == -np.inf
    expected = by_quad(lambda eta: stats.gamma.logpdf(2, 1 / PHI, 0, PHI / eta), -1, 1e-3, np.geomspace(1e-9, 1, 99))
    assert_tilted(np.array(found)[:, 1], expected, 1e-3)


@pytest.mark.parametrize("alpha", [1e-5, 0.3, 50.0])
def test_the_mass_can_be_differenced_in_alpha(alpha):
    y = np.array([0.0, 2, 30, 400])
    records = bound(families.NegativeBinomial(alpha=1), y)
    eta = np.log(y + 1.5)

    def score(step):
        below, above = (records.at([alpha * np.exp(h)]).tilted(eta, 0.5, 1.0).log_mass for h in (-step, step))
        return (above - below) / (2 * step)

    assert_allclose(score(1e-5), score(1e-3), rtol=1e-5, atol=1e-8)


def test_a_record_does_not_depend_on_the_others():
    rng = np.random.default_rng(0)
    y = rng.poisson(3, 30_000)
    mean, variance = rng.normal(1, 2, len(y)), rng.choice([0, 1e-7, 0.5, 300], len(y))
    whole = np.array(bound(families.Poisson(), y).tilted(mean, variance, 1.0))
    some = bound(families.Poisson(), y[::601]).tilted(mean[::601], variance[::601], 1.0)
    assert_allclose(some, whole[:, ::601], rtol=1e-9, atol=1e-10)


# Liabilities


def test_censored_records_are_tails_of_a_normal():
    y, a = np.array([1.0, 2, 3, 4]), np.array([1, 2, 0.5, 4])
    records = bound(sp.Censored("low", "high"), y, a, low=[0, 1, 0, 0], high=[False, False, True, False])
    mean, variance, dispersion = np.array([0.2, 3, 1, 4.4]), np.array([0.5, -0.4, 0, -0.1]), np.array([1, 2, 3, 4.0])

    def log_mass(mean):
        law = stats.norm(mean, np.sqrt(variance + dispersion / a))
        return np.choose([0, 1, 2, 0], [law.logpdf(y), law.logcdf(y), law.logsf(y)])

    h = 0.01
    five = np.array([log_mass(mean + k * h) for k in range(-2, 3)])
    expected = five[2], [1, -8, 0, 8, -1] @ five / (12 * h), [1, -16, 30, -16, 1] @ five / (12 * h**2)
    assert_allclose(records.tilted(mean, variance, dispersion), expected, rtol=1e-6)
    assert records.is_liability.all() and records.ends.tolist() == [0, -1, 1, 0]


@pytest.mark.parametrize("gap", [1e-8, 1e-3, 0.04, 0.3, 0.6, 5.0])
@pytest.mark.parametrize("mean", [-2e4, -3000.0, -45.0, -6.0, -0.2, 0.1, 2.0, 12.0, 900.0])
def test_a_class_is_exact_in_the_tails_and_when_it_is_narrow(gap, mean):
    records = bound(sp.Ordinal(), [0, 1, 2]).at([gap])
    found = np.array(records.tilted(np.full(3, mean), -0.5, 2.0))
    steps = np.r_[0, np.geomspace(1e-10, 1e5, 200)]
    for k, (lower, upper) in enumerate([(-1e5, 0), (0, gap), (gap, 1e5)]):
        points = np.r_[lower + steps, upper - steps, mean + np.linspace(-12, 12, 30)].clip(lower, upper)
        assert_tilted(found[:, k], by_quad(np.zeros_like, mean, 1.5, points), 1.5)


def test_a_weight_counts_identical_scores_under_any_residual():
    eta = np.array([0.3, -1.0, 2.0])
    once, twice = (bound(sp.Ordinal(), [0, 1, 2], weight).tilted(eta, 0.0, 2.5) for weight in (1.0, 2.0))
    assert_allclose(twice, 2 * np.array(once), rtol=1e-8)

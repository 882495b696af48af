"""One contract for every factor, declared and released, against dense formulas and finite differences."""

import pickle
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pandas as pd
import pytest
from numpy.linalg import inv, slogdet
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import toeplitz
from scipy.special import gamma, kv

from sommerpy.base.arrays import dense
from sommerpy.covariance import entries, neighbours
from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.covariance.structure import Scale, Structure

LEVELS, Q = pd.Index(list("abcde")), 5
RNG = np.random.default_rng(1)
COVARIANCE = np.cov(RNG.normal(size=(Q, 12)))
VALUES = np.array([2.0, 0.5, 3.0, 1.0, 4.0])
LOADINGS = np.tril(RNG.normal(size=(Q, 2)), -1) + 0.8 * np.eye(Q, 2)
POINTS = np.array([[0, 0], [1, 0], [0, 1.5], [2, 2], [3, 0.5]])
COVARIATE = np.array([3.0, 3.5, 5, 5.2, 9])
DX, DY = (np.subtract.outer(axis, axis) for axis in POINTS.T)
D = np.hypot(DX, DY)
LAG = toeplitz(np.arange(Q))
RING = toeplitz([0, 1.0, 0, 0, 1]) * np.add.outer(VALUES, VALUES)
DIRECTED = (np.roll(np.eye(Q), 1, axis=1) + 0.4 * np.eye(Q, k=-2)) / 2


def scaled(C, variances=VALUES):
    return C * np.sqrt(np.outer(variances, variances))


def from_partials(pacf):
    """Each autocorrelation from the definition of a partial correlation."""
    rho = [1.0]
    for h in range(1, Q):
        between, r = inv(toeplitz(rho[: h - 1])) if h > 1 else np.zeros((0, 0)), np.array(rho[1:h])
        rho.append(r @ between @ r[::-1] + [*pacf, 0, 0, 0][h - 1] * (1 - r @ between @ r))
    return toeplitz(rho)


def antedependence(beta, order):
    T = np.eye(Q)
    T[np.tril(order >= LAG, -1)] = -np.array(beta)
    return inv(T) @ np.diag(VALUES) @ inv(T).T


def matern(d, reach, nu):
    z = np.sqrt(2 * nu) * d / reach + 1e-30
    return 2 ** (1 - nu) / gamma(nu) * z**nu * kv(nu, z)


def stretched(angle, ratio):
    return np.hypot(DX * np.cos(angle) + DY * np.sin(angle), (DY * np.cos(angle) - DX * np.sin(angle)) / ratio)


def own(par):
    return par[0] * np.eye(Q) + np.exp(-par[1] * LAG)


def own_derivative(par, k):
    return [np.eye(Q), -LAG * np.exp(-par[1] * LAG)][k]


HET = {"variance": "heterogeneous", "values": VALUES}
GEOMETRIC = {"anisotropy": "geometric", "angle": 0.7, "ratio": 2.0}
CORRELATION, H, BETA = scaled(COVARIANCE, 1 / np.diag(COVARIANCE)), np.minimum(D / 2.6, 1), RNG.normal(size=7)
CASES = {
    "ism": ({}, np.eye(Q)),
    "dsm": ({"values": VALUES}, np.diag(VALUES)),
    "dsm theta": ({"theta": np.diag(VALUES)}, np.diag(VALUES)),
    "atm": ({"levs": list(LEVELS), "values": VALUES}, np.diag(VALUES)),
    "varm": ({"slope": -0.4}, np.diag(np.exp(-0.4 * COVARIATE))),
    "usm": ({"theta": COVARIANCE}, COVARIANCE),
    "usm default": ({}, 0.1 + 0.9 * np.eye(Q)),
    "csm": ({"rho": 0.4}, 0.4 + 0.6 * np.eye(Q)),
    "csm negative": ({"rho": -0.2}, -0.2 + 1.2 * np.eye(Q)),
    "csm het": ({"rho": 0.4, **HET}, scaled(0.4 + 0.6 * np.eye(Q))),
    "corgm": ({"theta": COVARIANCE}, CORRELATION),
    "corgm het": ({"theta": COVARIANCE, **HET}, scaled(CORRELATION)),
    "ar1m": ({"rho": -0.6}, (-0.6) ** LAG),
    "ar1m zero": ({"rho": 0}, np.eye(Q)),
    "ar1m het": ({"rho": 0.6, **HET}, scaled(0.6**LAG)),
    "ar2m": ({"pacf": [0.5, -0.3]}, from_partials([0.5, -0.3])),
    "ar2m het": (HET, scaled(from_partials([0.2, 0.1]))),
    "ar3m": ({"pacf": [0.5, -0.3, 0.4]}, from_partials([0.5, -0.3, 0.4])),
    "ar3m het": (HET, scaled(from_partials([0.2, 0.1, 0.05]))),
    "toeplitzm": ({"pacf": [0.5, -0.3, 0.4, 0.2]}, from_partials([0.5, -0.3, 0.4, 0.2])),
    "bandm": ({"rho": 0.52}, toeplitz([1, 0.52, 0, 0, 0])),
    "bandm second": ({"order": 2, "rho": [0.4, -0.2]}, toeplitz([1, 0.4, -0.2, 0, 0])),
    "mam": ({"theta": 2.0}, toeplitz([5, 2, 0, 0, 0])),
    "mam second": ({"order": 2, "theta": [0.5, -0.2]}, toeplitz([1.29, 0.4, -0.2, 0, 0])),
    "antem": ({"innovations": VALUES}, antedependence([0.1] * 4, 1)),
    "antem second": ({"order": 2, "beta": BETA, "innovations": VALUES}, antedependence(BETA, 2)),
    "fam": ({"k": 2, "loadings": LOADINGS, "specific": VALUES}, LOADINGS @ LOADINGS.T + np.diag(VALUES)),
    "fam common": ({"k": 2, "loadings": LOADINGS, "variance": "homogeneous"}, LOADINGS @ LOADINGS.T + np.eye(Q) / 2),
    "rrm": ({"k": 2, "loadings": LOADINGS}, LOADINGS @ LOADINGS.T),
    "rrm first": ({"loadings": -VALUES}, np.outer(VALUES, VALUES)),
    "sar": ({"W": DIRECTED, "rho": 0.8}, inv((np.eye(Q) - 0.8 * DIRECTED).T @ (np.eye(Q) - 0.8 * DIRECTED))),
    "sar signed": ({"W": DX / 9, "rho": 0.5}, inv((np.eye(Q) - DX / 18).T @ (np.eye(Q) - DX / 18))),
    "car": ({"W": sparse.csr_array(RING), "rho": 0.7}, inv(np.diag(RING.sum(axis=1)) - 0.7 * RING)),
    "ownm known": ({"K": COVARIANCE}, COVARIANCE),
    "ownm": ({"fun": own, "par": [0.5, 0.3]}, own([0.5, 0.3])),
    "ownm dfun": ({"fun": own, "par": [0.5, 0.3], "dfun": own_derivative}, own([0.5, 0.3])),
    "maternm": ({}, np.exp(-D / np.median(D[D > 0]))),
    "maternm smooth": ({"range": 2, "nu": 1.7}, matern(D, 2, 1.7)),
    "maternm geometric": ({"range": 2, "nu": 0.8, **GEOMETRIC}, matern(stretched(0.7, 2), 2, 0.8)),
    "maternm distance": ({"range": 2, "distance": LAG}, np.exp(-LAG / 2)),
    "metricm": ({"range": 2}, np.exp(-D / 2)),
    "metricm power": ({"model": "power", "rho": 0.6}, 0.6**D),
    "metricm power geometric": ({"model": "power", "rho": 0.6, **GEOMETRIC}, 0.6 ** stretched(0.7, 2)),
    "metricm gaussian": ({"model": "gaussian", "range": 2}, np.exp(-(D**2) / 4)),
    "metricm spherical": ({"model": "spherical", "range": 2.6}, 1 - 1.5 * H + 0.5 * H**3),
    "metricm circular": ({"model": "circular", "range": 2.6}, (np.arccos(H) - H * np.sqrt(1 - H**2)) * 2 / np.pi),
    "metricm manhattan": ({"metric": "manhattan", "range": 2}, np.exp(-(abs(DX) + abs(DY)) / 2)),
    "metricm product": ({"anisotropy": "product", "range": [2, 3]}, np.exp(-abs(DX) / 2 - abs(DY) / 3)),
    "metricm power product": (
        {"model": "power", "anisotropy": "product", "rho": [0.5, 0.8]},
        0.5 ** abs(DX) * 0.8 ** abs(DY),
    ),
}


def build(case):
    constructor = CONSTRUCTORS[case.split()[0]]
    first = {"coordinates": POINTS, "covariate": COVARIATE}.get(constructor.argument, LEVELS)
    return constructor.build(first, **CASES[case][0])


def differences(function, theta, step=1e-5):
    slopes = [(function(theta + e) - function(theta - e)) / (2 * step) for e in step * np.eye(len(theta))]
    return np.reshape(slopes, (len(theta), *np.shape(function(theta))))


def close(actual, expected, tolerance=1e-10):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def derivatives_of(matrix):
    stack = np.zeros((matrix.jacobian.shape[0], *matrix.shape))
    stack[:, matrix.rows, matrix.columns] = dense(matrix.jacobian)
    return stack


def check_latent(latent, K, dK):
    L, dL, core = dense(latent.root.matrix), derivatives_of(latent.root), latent.core
    G = inv(dense(core.entries.matrix))
    half = dL @ G @ L.T
    close(L @ G @ L.T, K)
    close(half + half.swapaxes(1, 2) - L @ G @ derivatives_of(core.entries) @ G @ L.T, dK, 1e-6)
    close(core.log_det, -slogdet(G)[1])
    close(core.log_det_gradient, np.tensordot(derivatives_of(core.entries), G))


@pytest.fixture(params=CASES)
def case(request):
    return request.param


@pytest.fixture(params=["declared", "released"])
def factor(request, case):
    return build(case).released() if request.param == "released" else build(case)


def test_every_constructor_has_a_case():
    assert {case.split()[0] for case in CASES} == set(CONSTRUCTORS)


@pytest.mark.parametrize("scale", [0.0, 1e-8, 7.0])
@pytest.mark.parametrize("order", [1, -1])
def test_natural_parameters_give_the_covariance_back(case, scale, order):
    other = CONSTRUCTORS["dsm"].build(pd.Index(["a", "b"]), values=[1, 3])
    declared = Structure((Scale.create(), *(build(case), other)[::order]))
    for structure in (declared, declared.released(np.zeros(len(declared.parameters), dtype=bool))):
        theta = structure.start * scale ** structure.scale_degrees()
        values = np.array([reported.value for _, reported in structure.natural(theta)])
        again = structure.at(structure.from_natural(values)).matrix()
        assert_allclose(again, structure.at(theta).matrix(), rtol=1e-12, atol=1e-13 * scale + 1e-25)


def test_the_start_is_the_textbook_matrix(case, factor):
    K = CASES[case][1]
    close(factor.at(factor.start).matrix(), K / K[0, 0])
    assert all(p.lower <= p.start <= p.upper for p in factor.parameters)
    assert len({p.name for p in factor.parameters}) == len(factor.parameters)
    assert sum(p.reference for p in factor.parameters) == factor.carries_scale


@pytest.mark.parametrize("route", ["small", "large"])
def test_every_form_of_the_shape_agrees(case, factor, route, monkeypatch):
    if route == "large":
        monkeypatch.setattr(entries, "SMALL", 0)
    rng = np.random.default_rng(2)
    theta = factor.start * rng.uniform(0.9, 1.1, len(factor.start))
    shape, V, T = factor.at(theta), rng.normal(size=(Q, 3)), np.cov(rng.normal(size=(Q, 4))) - np.eye(Q)
    K, dK = shape.matrix(), differences(lambda x: factor.at(x).matrix(), theta)
    assert (shape.size, shape.count) == (Q, len(theta))
    assert shape.is_diagonal == (case.split()[0] in ("ism", "dsm", "atm", "varm"))
    for form in filter(None, [shape, shape.latent, shape.low_rank()]):
        close(form.diagonal(), np.diag(K))
        close(form.apply(V), K @ V)
        close(form.apply_derivatives(V), dK @ V, 1e-6)
        close(form.contract(T), np.tensordot(dK, T), 1e-6)
        check_latent(form.latent, K, dK)
    close(pickle.loads(pickle.dumps(shape)).matrix(), K)
    close(shape.normalised().apply_derivatives(V), (dK - K * dK[:, :1, :1] / K[0, 0]) / K[0, 0] @ V, 1e-6)

    if case.startswith("rrm"):
        with pytest.raises(np.linalg.LinAlgError):
            shape.precision()
        return
    precision = shape.precision()
    close(dense(precision.entries.matrix), inv(K), 1e-9)
    close(-K @ derivatives_of(precision.entries) @ K, dK, 1e-6)
    close(precision.log_det, -slogdet(K)[1])
    close(precision.log_det_gradient, -np.tensordot(dK, inv(K)), 1e-6)


def test_low_rank_is_loadings_beside_a_diagonal(case, factor):
    form = factor.at(factor.start).low_rank()
    assert (form is not None) == (
        case.split()[0] in ["ism", "dsm", "atm", "varm", "fam", "rrm", "csm"] and case != "csm negative"
    )
    if form:
        specific = dense(form.root.matrix)[:, -Q:]
        close(specific, np.diag(np.diag(specific)))
        close(dense(form.core.entries.matrix), np.eye(form.root.shape[1]))


def test_patterns_do_not_depend_on_the_values(case, factor):
    def patterns(theta):
        shape = factor.at(theta)
        parts = [shape.latent.root, shape.latent.core.entries]
        parts += [] if case.startswith("rrm") else [shape.precision().entries]
        return [(part.shape, part.rows.tolist(), part.columns.tolist()) for part in parts]

    is_free = [p.lower < 0 and not case.startswith("ownm") for p in factor.parameters]
    assert patterns(np.where(is_free, 0.0, factor.start)) == patterns(factor.start)


def test_each_bound_can_be_evaluated(factor):
    for i, p in enumerate(factor.parameters):
        for bound in filter(np.isfinite, [] if factor.needs_cone or p.fixed else [p.lower, p.upper]):
            shape = factor.at(np.where(np.arange(len(factor.start)) == i, bound, factor.start))
            K, latent = shape.matrix(), shape.latent
            assert np.linalg.eigvalsh(K)[0] > -1e-9
            close(latent.matrix(), K, 1e-8)
            assert np.isfinite(shape.apply_derivatives(np.eye(Q))).all()
            assert np.isfinite(dense(latent.root.jacobian)).all() and np.isfinite(latent.core.log_det)


def test_release_keeps_the_report_and_frees_the_scale(case):
    declared = replace(build(case), name="f(x)")
    released = declared.released()
    before, after = declared.report(declared.start), released.report(released.start)
    assert [(r.name, r.degree) for r in before] == [(r.name, r.degree) for r in after]
    close([r.value for r in before], [r.value for r in after])
    assert released.name == "f(x)" and not any(p.fixed for p in released.parameters)
    assert all(p.fixed and p.start == 1 for p in declared.parameters if p.reference)
    assert released.carries_scale == declared.carries_scale != released.is_normalised
    assert any(p.given for p in released.parameters) == any(p.given for p in declared.parameters)
    close(released.released().start, released.start)
    if released.carries_scale:
        tripled = released.start * [3**p.degree for p in released.parameters]
        close(released.at(tripled).matrix(), 3 * declared.at(declared.start).matrix())
        close([r.value for r in released.report(tripled)], [r.value * 3**r.degree for r in after])


def test_symmetries_leave_the_matrix_alone(case, factor):
    directions = factor.symmetries(factor.start)
    assert len(directions) == (case in ("fam", "fam common", "rrm") and not factor.is_normalised)
    for direction in directions:
        assert direction.any()
        close(np.tensordot(direction, factor.at(factor.start).apply_derivatives(np.eye(Q)), 1), np.zeros((Q, Q)))


def test_approximate_recovers_what_the_family_holds(case, factor):
    K = CASES[case][1]
    theta = factor.approximate(K)
    assert all(p.lower <= x <= p.upper for p, x in zip(factor.parameters, theta))
    if case.split()[0] != "mam":
        # Principal components only approach a factor analysis with unequal specific variances.
        tolerance = 0.5 if case == "fam" else 1e-9
        close(factor.at(theta).matrix(), K / K[0, 0] if factor.is_normalised else K, tolerance)
    for awkward in (np.eye(Q), np.ones((Q, Q)), np.diag([0.0, 1, 2, 0, 1]), np.zeros((Q, Q))):
        assert np.isfinite(factor.at(factor.approximate(awkward)).matrix()).all()


def test_a_factor_is_plain_data(factor):
    def walk(value):
        if is_dataclass(value):
            assert value.__dataclass_params__.frozen
            return all(walk(getattr(value, field.name)) for field in fields(value))
        if isinstance(value, tuple):
            return all(map(walk, value))
        plain = isinstance(value, np.ndarray | pd.Index | sparse.csr_array | str | int | float | None)
        return plain or value in (own, own_derivative)

    assert walk(factor)
    close(pickle.loads(pickle.dumps(factor)).at(factor.start).matrix(), factor.at(factor.start).matrix())


@pytest.mark.parametrize(
    "case, release", [("usm", False), ("rrm", False), ("rrm", True), ("fam", True), ("csm het", True)]
)
def test_curvature_is_the_second_derivative(case, release):
    factor = build(case).released() if release else build(case)
    theta, quadratic = factor.start, [p.degree == 0.5 for p in factor.parameters]
    # The score determines M when M has no part wholly outside the span of the root.
    root = {"usm": np.eye(Q), "csm het": np.sqrt(VALUES)[:, None]}.get(case, LOADINGS)
    half = root @ np.random.default_rng(3).normal(size=root.T.shape)
    M = (half + half.T) / (0.4 + 0.6 * np.eye(Q) if case == "csm het" else 1)

    def score(x):
        return factor.at(x).contract(M) / 2

    close(factor.curvature(theta, score(theta)), -differences(score, theta) * np.outer(quadratic, quadratic), 1e-6)


@pytest.mark.parametrize("case", ["sar", "car"])
def test_factorising_agrees_with_eigenvalues(case, monkeypatch):
    small = build(case)
    monkeypatch.setattr(neighbours, "FEW_LEVELS", 0)
    large = build(case)
    assert large.pencil.eigenvalues is None
    close(*[(f.parameters[0].lower, f.parameters[0].upper) for f in (large, small)], 1e-8)
    for rho in (-0.9, 0.0, 0.99):
        expected, actual = (f.at(np.array([rho])).precision() for f in (small, large))
        close(actual.log_det, expected.log_det)
        close(actual.log_det_gradient, expected.log_det_gradient)

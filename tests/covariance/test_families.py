"""What is particular to each family: published values, names, edges and size."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sommerpy.covariance.catalogue import ALIASES, CONSTRUCTORS

ABC = pd.Index(["a", "b", "c"])
PATH = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
POINTS = np.array([[0.0, 0], [1, 0], [0, 2.5]])


def build(name, levels=ABC, **arguments):
    constructor = CONSTRUCTORS[name]
    return constructor.build(POINTS if constructor.argument == "coordinates" else levels, **arguments)


def matrix(*args, **arguments):
    factor = build(*args, **arguments)
    return factor.at(factor.start).matrix()


def test_check_values():
    assert_allclose(matrix("ar2m", pd.RangeIndex(5), pacf=(0.5, 0.2))[0], [1, 0.5, 0.4, 0.26, 0.184])
    assert_allclose(matrix("mam", order=2, theta=(0.5, 0.2))[0], [1, 0.465116, 0.155039], atol=5e-7)
    assert_allclose(
        matrix("antem", beta=(0.5, 0.3), innovations=(1, 2, 0.5)),
        [[1, 0.5, 0.15], [0.5, 2.25, 0.675], [0.15, 0.675, 0.7025]],
    )
    assert_allclose(matrix("car", W=PATH, rho=0.5)[[0, 0, 1], [1, 2, 1]], np.array([2, 1, 4]) / 7)
    assert_allclose(matrix("sar", W=PATH, rho=0.5)[[0, 0, 1], [1, 2, 1]], np.array([8, 5, 12]) / 7)
    _, below, diagonal = build("usm", ABC[:2], theta=[[1, 0.5], [0.5, 1]]).start
    assert_allclose([below, np.log(diagonal)], [0.5, -0.143841], atol=5e-7)


LOADINGS = "loading[a,F1] loading[b,F1] loading[c,F1]"
VARIANCES, RATIOS = "variance[a] variance[b] variance[c]", "variance_ratio[b] variance_ratio[c]"


@pytest.mark.parametrize(
    "name, arguments, declared, reported",
    [
        ("dsm", {}, RATIOS, VARIANCES),
        (
            "usm",
            {},
            "chol[b,a] chol_diag[b] chol[c,a] chol[c,b] chol_diag[c]",
            "variance[a] covariance[b,a] covariance[c,a] variance[b] covariance[c,b] variance[c]",
        ),
        ("csm", {"variance": "heterogeneous"}, f"rho {RATIOS}", f"rho {VARIANCES}"),
        ("corgm", {}, "chol[b,a] chol[c,a] chol[c,b]", "correlation[b,a] correlation[c,a] correlation[c,b]"),
        ("toeplitzm", {}, "pacf[1] pacf[2]", "pacf[1] pacf[2]"),
        ("mam", {}, "ma[1]", "ma[1]"),
        (
            "antem",
            {},
            "ante[b<-a] ante[c<-b] innovation_ratio[b] innovation_ratio[c]",
            "ante[b<-a] ante[c<-b] innovation_variance[a] innovation_variance[b] innovation_variance[c]",
        ),
        (
            "fam",
            {},
            f"{LOADINGS} specific_ratio[b] specific_ratio[c]",
            f"{LOADINGS} specific_variance[a] specific_variance[b] specific_variance[c]",
        ),
        ("fam", {"variance": "homogeneous"}, LOADINGS, f"{LOADINGS} common_specific_variance"),
        (
            "rrm",
            {"k": 2},
            "loading[b,F1] loading[c,F1] loading[b,F2] loading[c,F2]",
            f"{LOADINGS} loading[b,F2] loading[c,F2]",
        ),
        ("maternm", {"anisotropy": "geometric"}, "range nu angle ratio", "range nu angle ratio"),
        ("metricm", {"model": "power", "anisotropy": "product"}, "rho_x rho_y", "rho_x rho_y"),
    ],
)
def test_names_and_default_starts(name, arguments, declared, reported):
    factor = build(name, **arguments)
    assert [p.name for p in factor.parameters if not p.reference] == declared.split()
    assert [row.name for row in factor.report(factor.start)] == reported.split()
    assert not any(p.given for p in factor.parameters)


def test_aliases_point_to_real_constructors():
    assert all(name not in CONSTRUCTORS and call.split("(")[0] in CONSTRUCTORS for name, call in ALIASES.items())


@pytest.mark.parametrize("name", ["fam", "rrm"])
def test_loadings_are_reported_in_one_rotation(name):
    factor = build(name, pd.Index(list("abcde")), k=2).released()
    theta = np.random.default_rng(0).uniform(0.5, 2, len(factor.start))
    turned = np.r_[-theta[5:10], theta[:5], theta[10:]]
    loadings, specific = factor.loadings(theta)
    assert_allclose(loadings @ loadings.T + np.diag(specific), factor.at(theta).matrix())
    assert loadings[0, 1] == 0 and (loadings.diagonal() > 0).all()
    assert_allclose([row.value for row in factor.report(turned)], [row.value for row in factor.report(theta)])


def test_a_pilot_gives_a_start_inside_the_family():
    factor = build("fam", k=2).released()
    pilot = factor.pilot()
    assert pilot.rank == 1 and not pilot.is_normalised
    assert_allclose(factor.from_loadings(*factor.loadings(factor.start)), factor.start)
    loadings, specific = factor.loadings(factor.approximate(np.ones((3, 3))))
    assert np.linalg.matrix_rank(loadings) == 2 and (specific > 0).all()
    assert not build("usm").rank and build("usm").loadings(build("usm").start) is None


@pytest.mark.parametrize("release", [False, True])
def test_a_singular_covariance_is_recovered_exactly(release):
    factor = build("usm").released() if release else build("usm")
    K = np.outer([1, 1e-6, -1e6], [1, 1e-6, -1e6])
    assert_allclose(factor.at(factor.approximate(K)).matrix(), K, rtol=1e-10)


@pytest.mark.parametrize("K", [np.ones((3, 3)), np.diag([0.0, 1, 2]), np.zeros((3, 3))])
def test_the_root_gives_the_score_at_a_singular_covariance(K):
    factor, T = build("usm").released(), np.cov(np.random.default_rng(0).normal(size=(3, 5)))
    shape = factor.at(factor.approximate(K))
    root = shape.latent.root
    assert_allclose(2 * root.jacobian @ (T @ root.matrix).ravel(), shape.contract(T), atol=1e-7)


@pytest.mark.parametrize("end", ["lower", "upper"])
def test_compound_symmetry_is_accurate_at_its_ends(end):
    factor = build("csm", pd.RangeIndex(7))
    rho = getattr(factor.parameters[0], end)
    precision = factor.at(np.array([rho])).precision()
    assert_allclose(np.linalg.eigvalsh(precision.entries.matrix.toarray())[-1], 1e8, rtol=1e-6)
    assert_allclose(precision.log_det, -np.log((1 + 6 * rho) * (1 - rho) ** 6))


def test_a_zero_innovation_variance_is_exact():
    shape = build("antem").released().at(np.array([0.5, 2.0, 1.0, 0.0, 0.0]))
    assert_allclose(shape.matrix(), np.outer([1, 0.5, 1], [1, 0.5, 1]))
    assert_allclose(shape.apply_derivatives(np.eye(3))[3], np.outer([0, 1, 2], [0, 1, 2]))


def test_an_angle_turns_past_zero():
    declared = build("metricm", anisotropy="geometric")
    released, theta = declared.released(), np.array([1.0, -0.2, 2.0])
    reported = np.array([row.value for row in released.report(theta)])
    assert released.parameters[1].lower < -0.2 and reported[1] == pytest.approx(np.pi - 0.2)
    assert_allclose(declared.at(reported).matrix(), released.at(theta).matrix())


def test_a_function_that_leaves_the_covariances_turns_the_optimizer_back():
    factor = build("ownm", fun=lambda par: np.where(np.eye(3), 1, par[0]), par=[0.2])
    with pytest.raises(np.linalg.LinAlgError):
        factor.at(np.array([-0.9]))


def test_a_function_reports_its_own_values():
    arguments = {"fun": lambda par: np.diag([1, 1, np.exp(par[0])]), "par": {"log_ratio": 1.0}}
    named = build("ownm", **arguments)
    native = build("ownm", **arguments, native_report=lambda par: {"ratio": np.exp(par[0])})
    assert named.report(named.start) == [("log_ratio", 1.0, 0)]
    assert native.report(native.start) == [("ratio", pytest.approx(np.e), 0)]


@pytest.mark.parametrize("name", ["ism", "dsm", "ar1m", "ar3m", "mam", "csm", "sar", "car"])
def test_many_levels_are_never_dense(name):
    q = 10_000
    arguments = {"W": sparse.eye_array(q, k=1) + sparse.eye_array(q, k=-1)} if name in ("sar", "car") else {}
    factor = build(name, pd.RangeIndex(q), **arguments)
    tracemalloc.start()
    shape, v = factor.at(factor.start), np.random.default_rng(0).normal(size=(q, 1))
    product, root = shape.apply(v), shape.latent.root
    if name not in ("mam", "csm"):
        assert_allclose(shape.precision().entries.matrix @ product, v, atol=1e-10)
    if name not in ("sar", "car"):
        assert_allclose(shape.diagonal(), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < q * q and len(root.values) < 20 * q
    assert_allclose(pickle.loads(pickle.dumps(shape)).apply(v), product)

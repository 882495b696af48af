"""Products of factors, against np.kron."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sommerpy.covariance.catalogue import CONSTRUCTORS
from sommerpy.covariance.structure import Scale, Structure

AB, XYZ = pd.Index(["a", "b"]), pd.Index(["x", "y", "z"])
G = np.array([[2.0, 0.6], [0.6, 3.0]])


def factor(name, levels, **arguments):
    return replace(CONSTRUCTORS[name].build(levels, **arguments), name=name)


def structure(*factors, **scale):
    return Structure((Scale.create(**{"start": 2.0, **scale}), *factors))


def released(whole, tied=()):
    return whole.released(np.array([p.name in tied for p in whole.parameters]))


def report(whole, theta=None):
    return {row.name: row.value for _, row in whole.report(whole.start if theta is None else theta)}


STRUCTURES = [
    structure(),
    structure(factor("ism", XYZ)),
    structure(factor("usm", AB, theta=G), factor("ar1m", XYZ), factor("dsm", AB, values=[1, 4])),
    structure(factor("ar1m", XYZ, rho=-0.4), factor("ism", AB), factor("usm", AB, theta=G)),
    structure(factor("dsm", XYZ[:1]), factor("csm", XYZ, variance="heterogeneous")),
]


@pytest.fixture(params=[*STRUCTURES, *map(released, STRUCTURES)])
def whole(request):
    return request.param


def test_products_and_derivatives_match_the_dense_matrix(whole):
    rng, theta, q = np.random.default_rng(0), whole.start, whole.size
    sigma, V = whole.at(theta), rng.normal(size=(q, 2))
    K = np.ones((1, 1))
    for part, values in whole.split(theta):
        K = np.kron(K, part.at(values).matrix())
    steps = 1e-6 * np.eye(len(theta))
    dK = np.array([whole.at(theta + e).matrix() - whole.at(theta - e).matrix() for e in steps]) / 2e-6
    assert_allclose(sigma.matrix(), K)
    assert_allclose(sigma.diagonal(), K.diagonal())
    assert_allclose(sigma.apply(V), K @ V)
    assert_allclose(sigma.apply_derivatives(V), dK @ V, atol=1e-7)
    assert len(whole.coordinates()) == q

    records, T = rng.integers(q, size=30), np.cov(rng.normal(size=(30, 4)))
    a, b = records[:, None], records
    assert_allclose(np.prod(np.broadcast_arrays(T, *sigma.sample(a, b)), axis=0), T * K[a, b])
    assert_allclose(sigma.contract(T, a, b), np.tensordot(dK[:, a, b], T), atol=1e-5)
    assert_allclose(sigma.contract(T[0], b, b), dK[:, b, b] @ T[0], atol=1e-6)


def test_approximate_recovers_a_product(whole):
    sigma = 7 * whole.at(whole.start * np.linspace(0.9, 1.1, len(whole.start))).matrix()
    theta = whole.approximate(sigma)
    assert_allclose(whole.at(theta).matrix(), sigma, atol=1e-10)
    assert all(x == 1 for p, x in zip(whole.parameters, theta) if p.reference and p.fixed)
    assert_allclose(whole.at(whole.approximate(0 * sigma)).matrix(), 0, atol=1e-50)


@pytest.mark.parametrize("declared", STRUCTURES)
def test_release_keeps_the_covariance_and_the_report(declared):
    free = released(declared)
    assert_allclose(free.at(free.start).matrix(), declared.at(declared.start).matrix())
    assert report(free) == pytest.approx(report(declared))


def test_the_first_factor_absorbs_the_scale():
    assert report(STRUCTURES[1]) == {"sigma2": 2.0}
    first = {"variance[a]": 2, "covariance[b,a]": 0.6, "variance[b]": 3}
    later = {"rho": 0.3, "relative_variance[a]": 1, "relative_variance[b]": 4}
    assert report(STRUCTURES[2]) == pytest.approx(first | later)
    relative = {f"relative_{name}": value / 2 for name, value in first.items()}
    assert report(STRUCTURES[3]) == pytest.approx({"variance": 2, "rho": -0.4} | relative)


def test_relative_variances_skip_a_level_that_vanished():
    whole = released(structure(factor("ar1m", XYZ), factor("dsm", AB)))
    expected = {"variance": 5, "rho": 0.3, "relative_variance[a]": 0, "relative_variance[b]": 1}
    assert report(whole, np.array([1, 0.3, 0, 5])) == pytest.approx(expected)


HET = {"variance": "heterogeneous"}


@pytest.mark.parametrize(
    "whole, tied, is_released",
    [
        (structure(factor("dsm", XYZ), fixed=True), [], False),
        (structure(factor("dsm", XYZ)), ["sigma2"], False),
        (structure(factor("dsm", XYZ, fixed=[False, True])), [], False),
        (structure(factor("usm", AB)), ["chol[b,a]"], False),
        (structure(factor("corgm", XYZ, **HET)), [], True),
        (structure(factor("corgm", XYZ, **HET)), ["chol[y,x]"], False),
        (structure(factor("corgm", XYZ, fixed=[True, False, False])), [], False),
        (structure(factor("ar1m", XYZ, **HET)), ["rho"], True),
        (structure(factor("ar1m", XYZ, fixed=[True, False, False], **HET)), [], True),
        (structure(factor("antem", XYZ, fixed=[True, False, False, False])), [], True),
        (structure(factor("metricm", np.eye(3), model="power", fixed=True)), [], False),
    ],
)
def test_release_keeps_every_constraint(whole, tied, is_released):
    free = released(whole, tied)
    assert (free.factors[1] is not whole.factors[1]) == is_released
    kept = {p.name: p for p in free.parameters}
    assert all(kept[p.name] == p for p in whole.parameters if p.name in tied or (p.fixed and not p.reference))

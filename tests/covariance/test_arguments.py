"""Arguments are matched by label, copied, and refused with a reason."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sommerpy.base.messages import ModelWarning
from sommerpy.covariance.catalogue import CONSTRUCTORS

LEVELS = pd.Index([1, 2, 3])
POINTS = np.array([[0.0, 0], [1, 0], [0, 2], [3, 3]])
K = np.array([[2.0, 0.5, 0.1], [0.5, 3, -0.4], [0.1, -0.4, 1]])
W = np.array([[0.0, 1, 0], [1, 0, 2], [0, 2, 0]])


def build(name, first=None, **arguments):
    constructor = CONSTRUCTORS[name]
    default = POINTS if constructor.argument == "coordinates" else LEVELS
    return constructor.build(default if first is None else first, **arguments)


def matrix(name, **arguments):
    factor = build(name, **arguments)
    return factor.at(factor.start).matrix()


def shuffled(M):
    return pd.DataFrame(M, ["1", "2", "3"], [1.0, 2.0, 3.0]).iloc[[2, 0, 1], [1, 2, 0]]


@pytest.mark.parametrize(
    "name, argument, plain, labelled",
    [
        ("dsm", "values", [2, 3, 4], pd.Series([4, 2, 3], ["3", "1", "2"])),
        ("dsm", "values", [2, 3, 4], {3.0: 4, 2.0: 3, 1.0: 2}),
        ("dsm", "values", [2, 3, 4], pd.Series([2, 3, 4])),
        ("dsm", "theta", np.diag([2, 3, 4]), shuffled(np.diag([2, 3, 4]))),
        ("usm", "theta", K, shuffled(K)),
        ("usm", "theta", K, pd.DataFrame(K[::-1, ::-1], columns=[3, 2, 1])),
        ("usm", "theta", K, sparse.csr_array(K)),
        ("corgm", "theta", K, shuffled(K)),
        ("fam", "loadings", [2, 3, 4], pd.DataFrame({"F1": [4, 3, 2]}, [3, 2, 1])),
        ("antem", "beta", [0.2, 0.7], {"ante[3<-2]": 0.7, "ante[2<-1]": 0.2}),
        ("sar", "W", W, shuffled(W)),
        ("car", "W", W, shuffled(W).astype(pd.SparseDtype(float, 0.0))),
        ("car", "W", W, sparse.coo_matrix(W.astype(int))),
        ("ownm", "K", K, pd.DataFrame(np.pad(K, (1, 0)), [9, 1, 2, 3], [9, 1, 2, 3])),
    ],
)
def test_labels_decide_the_order(name, argument, plain, labelled):
    assert_allclose(matrix(name, **{argument: labelled}), matrix(name, **{argument: plain}))


@pytest.mark.parametrize("name, argument, value", [("ownm", "K", K), ("sar", "W", W), ("car", "W", W)])
def test_later_edits_do_not_reach_the_factor(name, argument, value):
    for given in (value.copy(), sparse.csr_array(value)):
        factor = build(name, **{argument: given})
        given *= 0
        assert_allclose(factor.at(factor.start).matrix(), matrix(name, **{argument: value}))


@pytest.mark.parametrize(
    "name, fixed, expected",
    [
        ("dsm", True, [True, True]),
        ("dsm", np.array([False, True]), [False, True]),
        ("dsm", {"variance_ratio[3]": True, "variance_ratio[2]": False}, [False, True]),
        ("rrm", [False, True], [False, True]),
        ("rrm", [False, False, True], [False, True]),
    ],
)
def test_fixed_has_a_flag_for_each_parameter(name, fixed, expected):
    assert [p.fixed for p in build(name, fixed=fixed).parameters] == [True, *expected]


def power(par):
    return par[0] ** np.abs(np.subtract.outer(np.arange(3), np.arange(3)))


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("dsm", {"values": [1, 2]}, "values must be one number, or 3"),
        ("dsm", {"values": [1, 0, 2]}, "above 0"),
        ("dsm", {"values": [1, np.nan, 2]}, "1 missing"),
        ("dsm", {"values": "2"}, "must hold numbers"),
        ("dsm", {"values": {1: 1, 2: 1, 4: 1}}, r"lacks 1 of the 3 labels \('3'\)"),
        ("dsm", {"values": {1: 1, 2: 1, 3: 1, 4: 1}}, "1 labels that are not in the model"),
        ("dsm", {"values": pd.Series([1, 1, 1], [1, 1, 2])}, "repeats"),
        ("dsm", {"values": 1, "theta": np.eye(3)}, "Keep one"),
        ("dsm", {"theta": K}, "diagonal matrix"),
        ("dsm", {"fixed": [True] * 3}, "each of the 2 parameters"),
        ("dsm", {"fixed": [0, 1]}, "True or False"),
        ("usm", {"theta": np.eye(2)}, "3 x 3"),
        ("usm", {"theta": np.tril(K)}, "symmetric"),
        ("usm", {"theta": np.ones((3, 3))}, "positive definite"),
        ("usm", {"first": pd.RangeIndex(5000)}, "memory"),
        ("csm", {"rho": -0.5}, "strictly between"),
        ("csm", {"first": LEVELS[:1]}, "at least 2 levels"),
        ("csm", {"values": [1, 2, 3]}, "heterogeneous"),
        ("csm", {"variance": "heterogenous"}, "Did you mean 'heterogeneous'"),
        ("ar1m", {"rho": 1}, "strictly between"),
        ("ar1m", {"rho": True}, "must hold numbers"),
        ("ar1m", {"rho": [0.1, 0.2]}, "one number"),
        ("ar3m", {}, "at least 4 levels"),
        ("mam", {"order": 3}, "from 1 to 2"),
        ("antem", {"order": 1.5}, "whole number"),
        ("fam", {"k": 3}, "from 1 to 2"),
        ("fam", {"k": 2, "loadings": [1, 2, 3]}, "3 × 2"),
        ("fam", {"specific": [1, 2, 3], "variance": "homogeneous"}, "one specific variance"),
        ("rrm", {"loadings": [0, 1, 1]}, "zero on its diagonal"),
        ("sar", {"W": np.triu(W)}, "no eigenvalue but zero"),
        ("sar", {"W": 0 * W}, "no eigenvalue but zero"),
        ("sar", {"W": sparse.eye_array(600, k=1), "first": pd.RangeIndex(600)}, "no eigenvalue but zero"),
        ("sar", {"W": W, "rho": 0.5}, "strictly between"),
        ("sar", {"W": sparse.csr_array(W * np.nan)}, "missing"),
        ("car", {"W": np.triu(W)}, "symmetric"),
        ("car", {"W": -W}, "negative weights"),
        ("car", {"W": W + np.eye(3)}, "diagonal"),
        ("car", {"W": W * (W > 1)}, r"no neighbour at 1 levels \(1\)"),
        ("ownm", {}, "K="),
        ("ownm", {"fun": K}, "K="),
        ("ownm", {"K": K, "par": [1]}, "no other argument"),
        ("ownm", {"K": -K}, "positive semidefinite"),
        ("ownm", {"fun": power, "par": [2]}, "positive definite"),
        ("ownm", {"fun": lambda par: K / par[0], "par": [0]}, "not finite"),
        ("ownm", {"fun": lambda par: np.eye(2), "par": [0]}, "3 x 3"),
        ("ownm", {"fun": power, "par": [0.5], "dfun": lambda par, k: np.eye(3)}, "not the derivative"),
        ("ownm", {"fun": power, "par": [0.5], "par_names": ["a", "b"]}, "par_names"),
        ("ownm", {"fun": power, "par": [0.5], "native_report": sum}, "dict"),
        ("maternm", {"first": POINTS[:1]}, "at least 2"),
        ("maternm", {"first": POINTS * np.nan}, "missing"),
        ("maternm", {"range": 0}, "above 0"),
        ("maternm", {"nu": 100}, "strictly between"),
        ("maternm", {"angle": 1}, "geometric"),
        ("maternm", {"anisotropy": "geometric", "angle": 45}, "radians"),
        ("maternm", {"anisotropy": "product"}, "must be one of"),
        ("maternm", {"anisotropy": "geometric", "first": POINTS[:2]}, "both of which vary"),
        ("maternm", {"distance": np.ones((4, 4))}, "zero diagonal"),
        ("maternm", {"distance": 1 - np.eye(4), "anisotropy": "geometric"}, "no anisotropy"),
        ("metricm", {"first": POINTS[:3], "distance": [[0, 1, 99], [1, 0, 1], [99, 1, 0]], "range": 9}, "no valid"),
        ("metricm", {"rho": 0.5}, "range, not rho"),
        ("metricm", {"model": "power", "range": 1}, "rho, not range"),
        ("metricm", {"model": "power", "first": POINTS / 1e6}, "exponential"),
        ("metricm", {"model": "circular", "first": np.eye(3)}, "up to 2 dimensions"),
        ("metricm", {"model": "gaussian", "metric": "manhattan"}, "manhattan"),
        ("metricm", {"model": "spherical", "anisotropy": "product"}, "product"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(name, **arguments)


def test_a_singular_gaussian_start_warns():
    with pytest.warns(ModelWarning, match="nearly singular"):
        build("metricm", np.arange(30.0)[:, None], model="gaussian")


def test_the_range_of_rho_is_found_past_an_exactly_singular_trial():
    # Stars of four leaves have the eigenvalues ±2, which is half the largest row sum: the first trial of a bisection.
    star = np.zeros((5, 5))
    star[0, 1:] = star[1:, 0] = 1
    (rho,) = build("sar", pd.RangeIndex(600), W=sparse.block_diag([sparse.coo_array(star)] * 120)).parameters
    assert rho.upper == pytest.approx(0.5, rel=2e-4)

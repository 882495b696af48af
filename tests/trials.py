"""A small, unbalanced, seeded trial, and a model of every structure for it."""

from functools import cache

import numpy as np
import pandas as pd

import sommerpy as sp

LINES = [f"g{i:02d}" for i in range(14)]


@cache
def _parts():
    rng = np.random.default_rng(5)
    grid = pd.MultiIndex.from_product(
        [["a", "b", "c", "d", "e"], range(1, 5), range(1, 7)], names=["env", "col", "row"]
    )
    data = grid.to_frame(index=False)
    n = len(data)
    data["id"] = np.concatenate([rng.permutation(LINES[:12] * 2) for _ in range(5)])
    data["rep"] = data.groupby(["env", "id"]).cumcount()
    data["dam"] = rng.choice(LINES[:6], n)
    data["plot"] = data["col"] * 10 + data["row"]
    data["x"], data["w"] = rng.normal(size=n), rng.uniform(0.5, 2, n)
    data["east"], data["north"] = 1.5 * data["col"], 1.1 * data["row"]
    line, env = pd.factorize(data["id"])[0], pd.factorize(data["env"])[0]
    data["y"] = 10 + env + rng.normal(size=14)[line] + 0.7 * rng.normal(size=(5, 14))[env, line] + rng.normal(size=n)
    data = data.sample(frac=0.88, random_state=1)

    parents = [(None, None)] * 4 + [tuple(rng.choice(LINES[:i], 2)) for i in range(4, 14)]
    pedigree = pd.DataFrame([(line, *pair) for line, pair in zip(LINES, parents)], columns=["id", "sire", "dam"])
    markers = pd.DataFrame(rng.integers(0, 3, (14, 40)), LINES)
    root = rng.normal(size=(14, 30))
    few = root[:, :9]
    return data, {
        "ped": sp.pedigree(pedigree),
        "G": sp.A_mat(markers),
        "dominance": sp.D_mat(sp.pedigree(pedigree)),
        "standardised": sp.A_mat(markers, frequencies=0.4, standardise=True),
        "orthogonal": sp.D_mat(markers, vitezica=True),
        "thin": sp.A_mat(markers.iloc[:, :6]),
        "K": sp.covariance(pd.DataFrame(root @ root.T / 30, LINES, LINES)),
        "pairwise": sp.covariance(pd.DataFrame(few @ few.T / 9 * (1 - 0.03 * np.eye(14)), LINES, LINES)),
        "path": np.eye(6, k=1) + np.eye(6, k=-1),
        "own": 0.5 * np.eye(5) + 0.5 * 0.6 ** np.abs(np.subtract.outer(range(5), range(5))),
        "decay": lambda par: np.exp(-par[0] * np.abs(np.subtract.outer(range(6), range(6)))),
        "M": rng.normal(size=(len(data), 9)),
    }


def trial():
    return _parts()[0].copy()


def context():
    return dict(_parts()[1])


def model(random=None, rcov=None, fixed="y ~ env + x", **options):
    return sp.MixedModel.from_formula(fixed, trial(), random, rcov, context=context(), **options)


FACTORS = [
    "dsm(row)",
    "usm(col)",
    "csm(row, rho=-0.1)",
    "csm(row, variance='heterogeneous')",
    "corgm(col)",
    "corgm(col, variance='heterogeneous')",
    "ar1m(row)",
    "ar1m(row, variance='heterogeneous')",
    "ar2m(row)",
    "ar3m(row, variance='heterogeneous')",
    "toeplitzm(row)",
    "mam(row, order=2)",
    "antem(row, order=2)",
    "fam(row, k=2)",
    "fam(row, variance='homogeneous')",
    "sar(row, W=path)",
    "car(row, W=path)",
    "ownm(row, fun=decay, par=[0.5])",
    "maternm(north)",
    "metricm(north, model='spherical', range=4)",
]
OTHER_AXIS = {"row": "env:col", "col": "env:row", "north": "env:col"}


def _residual(factor):
    axis = factor.split("(")[1].split(",")[0].rstrip(")")
    return f"vsm({factor}, ism({OTHER_AXIS[axis]}))"


OF_TRENDS_AND_SECTIONS = [
    ("spl(x, knots=6) + id", "vsm(varm(w), ism(units))"),
    ("vsm(dsm(env), ism(spl(x, knots=4)))", "vsm(dsm(env), varm(north), ism(units))"),
    ("vsm(ism(spl(x, knots=4)), ism(id), Gu=ped)", "vsm(usm(env), varm(north), ism(plot))"),
    ("vsm(varm(north), ism(id), Gu=ped)", "dsumm(vsm(varm(w), ism(units)), by=env, levels=['b', 'c'])"),
    ("vsm(bandm(row, 2), ism(id), Gu=ped)", "vsm(bandm(row, 2), ism(env:col))"),
    (
        "id",
        "dsumm(vsm(ar1m(col), ar1m(row)), by=env, levels=['b', 'e'])"
        " + dsumm(vsm(ism(col), bandm(row)), by=env, levels='c')",
    ),
]

OF_TRAITS_AND_KIN = [
    ("vsm(usm(env, zero=[('a', 'c'), ('b', 'e')]), ism(id), Gu=ped)", "vsm(usm(col, zero=c(1, 4)), ism(env:row))"),
    ("vsm(usm(C(rep):leg(x, 1, range=c(-4, 4))), ism(id), Gu=ped)", None),
    ("spl(x, knots=4):env", None),
    ("strm(vsm(usm(rep), ism(id)), vsm(atm(rep, levs=c(0, 1)[-1]), ism(dam)), Gu=ped)", None),
    ("strm(vsm(usm(rep), ar1m(col), ism(id)), vsm(usm(rep), ar1m(col), ism(dam)), Gu=G)", None),
    ("strm(vsm(usm(rep), ism(id)), vsm(usm(rep), ism(dam)), Gu=ped, product=TRUE)", None),
    ("vsm(ism(id), Gu=ped) + vsm(ism(id), Gu=dominance)", None),
    ("vsm(usm(env), ism(id), Gu=standardised) + vsm(ism(id), Gu=orthogonal)", None),
    ("vsm(ownm(dam, K=ped), ism(id), Gu=G)", None),
    ("vsm(ownm(dam, K=ped), ownm(id, K=G))", None),
]

# (random, rcov)
MODELS = [
    (None, None),
    ("id + env:col", None),
    ("vsm(ism(id), Gu=ped)", "vsm(dsm(env), ism(units))"),
    ("vsm(ism(id), Gu=G)", None),
    ("vsm(usm(env), ism(id), Gu=thin)", None),
    ("vsm(usm(env), ism(id), Gu=K) + col", "vsm(usm(env), ism(plot))"),
    ("vsm(usm(cbind(1, x)), ism(id), Gu=ped)", None),
    ("vsm(usm(cbind(1, x)), ism(id))", None),
    ("vsm(atm(env, levs=['b', 'd']), ism(id))", None),
    ("vsm(rrm(env, k=2), ism(id), Gu=ped)", None),
    ("vsm(fam(env), ism(id), Gu=K) + row", "vsm(dsm(env), ism(units))"),
    ("vsm(dsm(env), ar1m(col), ism(id), Gu=G)", None),
    ("vsm(usm(env), dsm(col), ism(row))", None),
    ("vsm(ownm(env, K=own), ism(id))", None),
    ("vsm(ar1m(col), ar1m(row))", None),
    ("vsm(maternm(east, north, anisotropy='geometric'))", None),
    ("vsm(ism(overlay(id, dam)), Gu=ped)", None),
    ("vsm(dsm(leg(x, 2)), ism(id))", None),
    ("vsm(ism(M))", None),
    ("vsm(dsm(env), ism(M))", None),
    ("covm(vsm(ism(id), Gu=ped), vsm(ism(dam), Gu=ped))", None),
    ("id + units", "vsm(dsm(env), ar1m(col), ar1m(row))"),
    ("id", "dsumm(vsm(ar1m(col), ar1m(row)), by=env, levels=['a', 'b'])"),
    ("id", "vsm(usm(env), ar1m(col), ar1m(row))"),
    *((f"vsm({factor}, ism(id), Gu=ped)", None) for factor in FACTORS),
    *(("id", _residual(factor)) for factor in FACTORS),
    *OF_TRENDS_AND_SECTIONS,
    *OF_TRAITS_AND_KIN,
]

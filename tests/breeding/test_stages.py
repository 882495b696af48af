"""Many fits, and two stages against one."""

import os
import pickle
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from joblib import cpu_count, parallel_config
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import sommerpy as sp
from sommerpy.breeding import parallel
from sommerpy.linalg.threads import allowed_threads

FIRST, SECOND = {"fixed": "y ~ id"}, {"fixed": "y ~ env", "random": "id"}


def sparse_testing():
    """Each trial lacks other lines, and one line has no response in one trial."""
    data = trials.trial()
    data = data[data["id"].str[1:].astype(int) % 5 != pd.factorize(data["env"], sort=True)[0]].copy()
    data.loc[(data["env"] == "a") & (data["id"] == "g01"), "y"] = np.nan
    return data


def test_two_stages_give_the_blups_of_one():
    data, K = sparse_testing(), trials.context()["K"]
    sigma, field = np.eye(5) * 0.4 + 0.9, "vsm(ar1m(col), ar1m(row))"
    spatial = {"rcov": field, "covPar": [0.3, [1.2, 0.4, 0.6]]}
    result = sp.two_stage(
        data,
        "env",
        "id",
        first={"fixed": "y ~ id + x", "random": "col", "covPar": [0.3, 0.7]},
        second={"fixed": "y ~ env", "random": "vsm(usm(env), ism(id), Gu=K)", "covPar": [sigma, 1.0]},
        overrides={"b": spatial, "d": spatial},
    )

    data = data.dropna()
    env, col, row = (data[name].to_numpy() for name in ("env", "col", "row"))
    errors = 1.2 * 0.4 ** abs(col - col[:, None]) * 0.6 ** abs(row - row[:, None])
    R = np.where(np.isin(env, ["b", "d"]), errors, 0.7 * np.eye(len(data))) + 0.3 * (col == col[:, None])
    E, lines = textbook.indicators(env), data["id"].to_numpy()[:, None] == np.array(trials.LINES)
    Z, G = (E[:, :, None] * lines[:, None]).reshape(len(data), -1), np.kron(sigma, K.matrix)
    P = textbook.projection(Z @ G @ Z.T + R * (env == env[:, None]), np.hstack([E, E * data[["x"]].to_numpy()]))
    assert_allclose(result.second.blups[0].T.to_numpy().ravel(), G @ Z.T @ P @ data["y"], rtol=0, atol=1e-8)
    assert_allclose(result.second.pev[0].T.to_numpy().ravel(), np.diag(G - G @ Z.T @ P @ Z @ G), rtol=0, atol=1e-8)
    assert len(result.means) == len(data.groupby(["env", "id"]))


def test_two_stages_estimate_the_genetic_variances_of_one():
    data = sparse_testing()
    data["id"] = data["id"].str[1:].astype(int)
    first = {"fixed": "y ~ C(id) + C(rep)", "covPar": [0.9]}
    two = sp.two_stage(data, "env", "id", first, {"fixed": "y ~ env", "random": "id + env:id"}).second
    one = sp.mmes("y ~ env:C(rep)", "id + env:id", "vsm(ism(units), sigma2=0.9, fixedSigma2=True)", data)
    assert_allclose(two.varcomp["estimate"][:2], one.varcomp["estimate"][:2], atol=1e-3)  # two runs of the optimizer
    assert two.varcomp.iloc[-1][["estimate", "status"]].tolist() == [1.0, "fixed"]


def test_the_means_keep_the_columns_that_describe_them():
    data = sparse_testing().assign(family=lambda d: d["id"].str[1], year=lambda d: d["env"] < "c")
    result = pickle.loads(pickle.dumps(sp.two_stage(data, "env", "id", FIRST, SECOND | {"random": "id + family"})))
    assert set(result.means) == {"env", "id", "family", "year", "y", "std_error"}
    cells = data.dropna().groupby(["env", "id"])["y"]
    assert_allclose(result.means["y"], cells.mean())
    variance = result.first["c"].varcomp["estimate"].iloc[0]
    assert_allclose(result.vcov["c"], np.diag(variance / cells.size()["c"]), atol=1e-10)


def test_trials_that_fail_are_named():
    data = sparse_testing()
    data.loc[data["env"] == "b", "y"] = np.nan
    data["block"] = data["id"] < "g06"
    overrides = {"d": {"fixed": "y ~ 1", "random": "id"}, "e": {"fixed": "y ~ block + id"}}
    with pytest.raises(ValueError, match=r"(?s)3 of the 5 trials failed \('b', 'd', 'e'\).*shrunk.*not estimable"):
        sp.two_stage(data, "env", "id", FIRST, SECOND, overrides=overrides)
    with pytest.warns(sp.ModelWarning, match="'b', 'd', 'e'"):
        result = sp.two_stage(data, "env", "id", FIRST, SECOND, overrides=overrides, errors="warn")
    assert list(result.first) == list(result.means["env"].unique()) == ["a", "c"]
    assert result.first.table["error"].dropna().to_dict() == result.first.failed
    assert "3 failed" in repr(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"genotype": "idd"}, "Did you mean 'id'"),
        ({"first": "y ~ id"}, "arguments of mmes"),
        ({"second": SECOND | {"weights": "w"}}, "'weights'"),
        ({"second": SECOND | {"fixed": "log(y) ~ env"}}, "second response"),
        ({"overrides": {"z": {}}}, "'z'"),
        ({"overrides": {"a": {"fixed": "x ~ id"}}}, "different responses"),
        ({"errors": "ignore"}, "errors"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_stages_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        sp.two_stage(trials.trial(), **{"trial": "env", "genotype": "id", "first": FIRST, "second": SECOND} | changes)


def test_fits_by_formula_and_level_are_those_of_mmes():
    data, kinship = trials.trial().query("env < 'c'"), trials.context()["K"]  # noqa: F841  (named in the formula)
    fits = sp.fit_many(["y ~ 1", "x ~ 1"], "vsm(ism(id), Gu=kinship)", data=data, by="env", reml=False)
    assert list(fits) == [("y ~ 1", "a"), ("y ~ 1", "b"), ("x ~ 1", "a"), ("x ~ 1", "b")]
    alone = sp.mmes("y ~ 1", "vsm(ism(id), Gu=kinship)", data=data.query("env == 'b'"), reml=False)
    assert fits.table.loc[("y ~ 1", "b"), "llf"] == alone.llf
    assert fits.varcomp["estimate"].iloc[2:4].tolist() == alone.varcomp["estimate"].tolist()
    assert list(sp.fit_many(["y ~ 1", "x ~ 1"], data=data)) == ["y ~ 1", "x ~ 1"]


def test_warnings_carry_the_name_of_their_fit_once():
    data = trials.trial()
    data.loc[data.index[data["env"] == "c"][0], "x"] = np.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sp.fit_many("y ~ x", data=data, by="env")
    assert [str(warning.message)[:8] for warning in caught] == ["c: 1 of "]


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_processes_give_the_same_fits(backend):
    arguments = {"fixed": "y ~ x", "random": "vsm(ism(id), Gu=ped)", "data": trials.trial(), "by": "env"}
    with parallel_config(backend):
        here, there = (sp.fit_many(**arguments, context=trials.context(), n_jobs=n) for n in (1, 2))
        assert os.getpid() not in parallel.run_all(os.getpid, [()] * 4, 2, "")
    pd.testing.assert_frame_equal(there.varcomp, here.varcomp)
    pd.testing.assert_frame_equal(there["e"].pev[0], here["e"].pev[0])


def test_dask_gives_the_same_fits(tmp_path):
    distributed = pytest.importorskip("distributed")
    arguments = {"fixed": "y ~ x", "random": "id", "data": trials.trial(), "by": "env"}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, local_directory=tmp_path, **loopback) as cluster,
        distributed.Client(cluster),
        parallel_config("dask"),
    ):
        assert os.getpid() not in parallel.run_all(os.getpid, [()], None, "")
        there = sp.fit_many(**arguments)
    pd.testing.assert_frame_equal(there.varcomp, sp.fit_many(**arguments).varcomp)


def test_workers_share_the_blas_threads():
    with threadpool_limits(cpu_count()), parallel_config("threading"):
        before = allowed_threads()
        assert parallel.run_all(allowed_threads, [()] * 4, cpu_count(), "") == [1] * 4
        assert allowed_threads() == before


@pytest.mark.parametrize(("terminal", "delay", "shown"), [(True, 0, True), (True, 60, False), (False, 0, False)])
def test_progress_is_for_long_runs_in_a_terminal(terminal, delay, shown, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr("sommerpy.base.progress.QUIET_SECONDS", delay)
    parallel.run_all(abs, [(1,), (2,)], None, " trials")
    assert ("trials" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("argument", ["weights", "offset", "W"])
@pytest.mark.parametrize("labelled", [True, False])
def test_fit_many_splits_vectors_with_the_rows(argument, labelled):
    data = trials.trial()
    value = data["w"].sort_values() if labelled else data["w"].to_numpy()
    if argument == "W":
        value = pd.DataFrame(np.diag(value), value.index, value.index) if labelled else np.diag(value)
    own = data["w"][data["env"] == "b"].to_numpy()
    overrides = {"b": {argument: np.diag(own) if argument == "W" else own}, "c": {argument: value}}
    fits = sp.fit_many("y ~ x", "id", data=data, by="env", overrides=overrides, **{argument: value})
    for env, rows in data.groupby("env"):
        alone = sp.mmes("y ~ x", "id", data=rows, **{"offset" if argument == "offset" else "weights": "w"})
        assert fits[env].llf == pytest.approx(alone.llf)

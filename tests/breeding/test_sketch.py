"""`reml_exact` against a general optimiser on the textbook likelihood, and `reml_sketch` against `reml_exact`."""

import pickle
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from scipy.sparse.linalg import aslinearoperator

import sommerpy as sp
from sommerpy.base.messages import ConvergenceWarning
from sommerpy.engines import sketch

N = 240
DATA = sp.sim_genomic(n=N, p=300, pops=3, seed=3)
Y, G = DATA.y, DATA.G
X = np.column_stack([np.ones(N), 2000 + np.random.default_rng(0).standard_normal(N)])
HERDS = textbook.indicators(np.arange(N) % 30)
TWO = Y + HERDS @ np.random.default_rng(1).standard_normal(30)


def assert_close_to_exact(fit, exact):
    assert fit.converged and exact.converged
    assert ((fit.sigma2 - exact.sigma2).abs() <= 3.5 * fit.mc_error.drop("h2") + 1e-4).all()
    assert (fit.mc_error < 0.5 * fit.se).all()


def test_exact_is_the_maximum_of_the_textbook_likelihood():
    def deviance(logs):
        return -textbook.log_likelihood(Y, X - [0, 2000], np.exp(logs[0]) * G + np.exp(logs[1]) * np.eye(N))

    fit = sp.reml_exact(Y, G, X)
    assert_allclose(fit.sigma2, np.exp(optimize.minimize(deviance, [-1, -1], jac="3-point").x), rtol=1e-4)
    assert fit.converged and fit.approx == "exact" and not fit.history["trace_se"].any() and not fit.mc_error.any()


@pytest.mark.parametrize("method", [sp.reml_exact, sp.reml_sketch])
def test_by_products_are_the_textbook_ones_at_the_estimates(method):
    fit = method(Y, G, X)
    g, e = fit.sigma2
    V = g * G + e * np.eye(N)
    P, phi = textbook.projection(V, X - [0, 2000]), np.linalg.inv(X.T @ np.linalg.solve(V, X))
    F = np.column_stack([G @ P @ Y, P @ Y])
    omega, d = np.linalg.inv(F.T @ P @ F / 2), G.diagonal().mean()
    gradient = d * np.array([e, -g]) / (d * g + e) ** 2
    assert fit.h2 == pytest.approx(d * g / (d * g + e))
    assert_allclose(fit.beta, phi @ X.T @ np.linalg.solve(V, Y), rtol=1e-4)
    assert_allclose(fit.beta_cov, phi, rtol=1e-4)
    assert_allclose(fit.blups, g * G @ P @ Y, atol=1e-4)
    assert_allclose(fit.se, np.sqrt([*omega.diagonal(), gradient @ omega @ gradient]), rtol=1e-4)
    last = fit.history.iloc[-1]
    assert abs(last["trace_PG"] - np.vdot(P, G)) < 3.5 * last["trace_se"] + 1e-6
    assert_allclose(fit.mc_error[:2], np.abs(omega @ [-1, g / e]) * last["trace_se"] / 2, rtol=1e-3)


@pytest.mark.parametrize("estimator", ["xtrace", "hutchinson"])
def test_the_sketch_is_within_its_monte_carlo_error(estimator):
    assert_close_to_exact(sp.reml_sketch(Y, G, estimator=estimator), sp.reml_exact(Y, G))


@pytest.mark.parametrize(
    ("form", "options", "approx"),
    [
        (sp.grm_matrix(DATA.M), {}, "rpchol"),
        (sparse.csr_array(G), {"rank": 3}, "rpchol"),
        (aslinearoperator(G), {}, "nystrom"),
        (G.dot, {"rank": 1000}, "nystrom"),
        (pd.DataFrame(G), {"approx": "nystrom", "start": [9.0, 0.01]}, "nystrom"),
    ],
)
def test_the_answer_depends_on_neither_the_form_of_g_nor_the_preconditioner(form, options, approx):
    fit = sp.reml_sketch(Y, form, **options)
    assert_allclose(fit.sigma2, sp.reml_sketch(Y, G).sigma2, rtol=1e-4)
    assert fit.approx == approx and fit.rank <= min(options.get("rank", 100), N)


def test_a_full_subspace_changes_only_the_work(monkeypatch):
    roomy = sp.reml_sketch(TWO, [G, HERDS @ HERDS.T], m=10, rank=10)
    monkeypatch.setattr(sketch, "KRYLOV_ROOM", 10)
    monkeypatch.setattr(sketch, "RESERVE", 30)
    cramped = sp.reml_sketch(TWO, [G, HERDS @ HERDS.T], m=10, rank=10)
    assert_allclose(cramped.sigma2, roomy.sigma2, rtol=1e-4)
    assert cramped.converged and cramped.cg_iterations > roomy.cg_iterations


def test_several_kernels():
    kernels = {"additive": G, "herd": HERDS @ HERDS.T}
    fit = sp.reml_sketch(TWO, kernels)
    assert_close_to_exact(fit, sp.reml_exact(TWO, kernels))
    assert list(fit.blups) == ["additive", "herd"] and "trace_se_herd" in fit.history


def test_a_kernel_with_a_decaying_spectrum_gains_from_its_preconditioner():
    rng = np.random.default_rng(2)
    points = rng.uniform(size=(400, 2))
    y, K = np.sin(6 * points).sum(axis=1) + 0.3 * rng.standard_normal(400), sp.kernel_matrix(points, "matern52")
    fit = sp.reml_sketch(y, K, m=10)
    assert_close_to_exact(fit, sp.reml_exact(y, K))
    assert fit.cg_iterations < sp.reml_sketch(y, K, m=10, rank=1).cg_iterations


@pytest.mark.parametrize("method", [sp.reml_exact, sp.reml_sketch])
def test_no_genetic_variance_is_a_boundary_estimate(method):
    y = np.linalg.eigh(G)[1][:, 1:100] @ np.random.default_rng(0).standard_normal(99)
    fit = method(y, G)
    assert fit.converged and fit.boundary == ("genetic",) and np.isnan(fit.se["h2"])
    assert fit.sigma2.tolist() == [0, pytest.approx(y.var(ddof=1), rel=1e-5)]


@pytest.mark.parametrize("method", [sp.reml_exact, sp.reml_sketch])
def test_no_residual_variance_is_a_boundary_estimate(method):
    y = G @ np.random.default_rng(0).standard_normal(N)
    fit = method(y, G)
    assert fit.converged and fit.boundary == ("residual",)
    assert fit.sigma2["genetic"] == pytest.approx(y @ np.linalg.pinv(G, 1e-10) @ y / (N - 1), rel=1e-3)


def test_units_and_seeds():
    fit = sp.reml_sketch(Y, G)
    assert_allclose(sp.reml_sketch(1e6 * Y, 1e-4 * G).sigma2, fit.sigma2 * [1e16, 1e12], rtol=1e-4)
    assert fit.seed == 1 and sp.reml_sketch(Y, G).h2 == fit.h2
    drawn = sp.reml_sketch(Y, G, seed=np.random.default_rng(0))
    assert sp.reml_sketch(Y, G, seed=drawn.seed).h2 == drawn.h2 != fit.h2


def test_the_record_of_a_fit():
    fit = pickle.loads(pickle.dumps(sp.reml_sketch(Y, lambda V: G @ V, m=21, tol=1e-3)))
    assert list(fit.history) == ["iteration", "genetic", "residual", "trace_PG", "trace_se", "change"]
    assert (fit.history["change"] < 1e-3).tolist() == [False] * (fit.iterations - 1) + [True]
    assert (fit.n, fit.m) == (N, 20) and fit.solves > 20 * fit.iterations
    assert "mc_error" in repr(fit) and len(fit.plot().axes[0].lines) == 2
    assert fit.plot()._repr_png_().startswith(b"\x89PNG")


def test_limits_never_yield_convergence(monkeypatch):
    with pytest.warns(ConvergenceWarning, match="maxit"):
        fit = sp.reml_sketch(Y, G, maxit=1)
    assert (fit.converged, fit.iterations) == (False, 1)
    monkeypatch.setattr(sketch, "MOST_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="Raise rank"):
        assert not sp.reml_sketch(Y, G, rank=2).converged


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_in_a_terminal(terminal, monkeypatch, capsys):
    monkeypatch.setattr("sommerpy.base.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    sp.reml_sketch(Y, G)
    assert ("Fitting" in capsys.readouterr().err) == terminal


INDEFINITE = G - 0.3 * np.eye(N)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"G": INDEFINITE}, "not positive semidefinite"),
        ({"G": INDEFINITE.dot}, "not positive semidefinite"),
        ({"G": np.triu(G)}, "not symmetric"),
        ({"G": lambda V: np.full(V.shape, np.nan)}, "returned NaN"),
        ({"G": G[1:, 1:]}, "239 rows"),
        ({"G": np.eye(N)}, "cannot tell"),
        ({"y": np.r_[np.nan, Y[1:]]}, "1 missing"),
        ({"y": np.ones(N)}, "no variance"),
        ({"X": np.ones((N, 2))}, "full column rank"),
        ({"start": [0, 1]}, "positive variance"),
        ({"tol": 0}, "tol must"),
        ({"y": pd.Series(Y, np.arange(N)[::-1]), "G": sp.grm_matrix(DATA.M, labels=np.arange(N))}, "another order"),
    ],
)
@pytest.mark.parametrize("method", [sp.reml_exact, sp.reml_sketch])
def test_refusals(method, changes, message):
    with pytest.raises(ValueError, match=message):
        method(**{"y": Y, "G": G} | changes)


@pytest.mark.parametrize("options", [{"m": 3}, {"m": N + 1}, {"rank": 0}, {"estimator": "x"}, {"approx": "rpchol"}])
def test_refused_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sp.reml_sketch(Y, G.dot, **options)


def test_on_a_cluster_the_genotypes_stay_with_the_workers(tmp_path):
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers = list(client.nthreads())
        chunks = [client.scatter(part, workers=[at]) for part, at in zip(np.split(DATA.M, 6), 3 * workers)]
        M = da.concatenate([da.from_delayed(chunk, (N // 6, 300), np.int8) for chunk in chunks])
        fit = sp.reml_sketch(Y, sp.grm_matrix(M), rank=10, m=120, tol=0.01)
        held = Counter(worker for holders in client.who_has(chunks).values() for worker in holders)
    assert_allclose(fit.sigma2, sp.reml_sketch(Y, sp.grm_matrix(DATA.M), rank=10, m=120, tol=0.01).sigma2, rtol=1e-6)
    assert set(held) == set(workers) and max(held.values()) < 6

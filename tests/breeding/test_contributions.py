from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import sommerpy as sp
from sommerpy.breeding import frontier

MARKERS = sp.datasets.load("simulated_markers")
IDS = MARKERS.index[::4]
MERIT = pd.Series(np.random.default_rng(0).normal(50, 3, len(IDS)), IDS)
SEX = pd.Series(np.where(np.arange(len(IDS)) % 3, "F", "M"), IDS)
PEDIGREE = sp.pedigree(sp.datasets.load("simulated_pedigree"))
MATRICES = {"pedigree": PEDIGREE, "centred": sp.A_mat(MARKERS.loc[IDS]), "low rank": sp.A_mat(MARKERS.iloc[:, :12])}


def general(Gu, limit, sex=None, upper=None):
    """SLSQP on the problem as it is stated. With no limit, the least coancestry."""
    A = Gu.submatrix(IDS).to_numpy()
    m = (MERIT - MERIT.mean()).to_numpy()
    groups = np.ones((1, len(m))) if sex is None else pd.get_dummies(sex).to_numpy(float).T
    rules = [{"type": "eq", "fun": lambda c: groups @ c - 1 / len(groups), "jac": lambda c: groups}]
    if limit is not None:
        rules.append({"type": "ineq", "fun": lambda c: limit - c @ A @ c / 2, "jac": lambda c: -A @ c})
    objective = (lambda c: (c @ A @ c / 2, A @ c)) if limit is None else (lambda c: (-m @ c, -m))
    bounds = optimize.Bounds(np.zeros(len(m)), np.inf if upper is None else upper)
    settings = {"bounds": bounds, "constraints": rules, "options": {"ftol": 1e-13, "maxiter": 500}}
    c = optimize.minimize(objective, np.full(len(m), 1 / len(m)), jac=True, method="SLSQP", **settings).x
    return c, c @ A @ c / 2


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize(("sex", "upper"), [(None, None), (SEX, None), (None, 0.1), (SEX, 0.07)])
@pytest.mark.parametrize("room", [0.002, 0.03, 1.0])
def test_a_general_optimiser_agrees(matrix, sex, upper, room, monkeypatch):
    monkeypatch.setattr(frontier, "SHORTLIST", 3)
    monkeypatch.setattr(frontier, "LARGEST_BLOCK", 25)
    Gu = MATRICES[matrix]
    limit = general(Gu, None, sex, upper)[1] + room
    c, coancestry = general(Gu, limit, sex, upper)
    plan = sp.optimal_contributions(MERIT, Gu, limit, sex, upper)
    assert plan.gain == pytest.approx(c @ MERIT, abs=1e-6)
    assert plan.coancestry == pytest.approx(coancestry, abs=1e-7)
    assert plan.coancestry <= limit + 1e-12
    assert plan.contributions.sum() == pytest.approx(1, abs=1e-12)
    np.testing.assert_allclose(plan.contributions, c, atol=1e-4)


@pytest.mark.parametrize("matrix", MATRICES)
def test_an_impossible_limit_gives_the_lowest_which_can_be_met(matrix):
    Gu = MATRICES[matrix]
    with pytest.raises(ValueError, match="lowest possible") as error:
        sp.optimal_contributions(MERIT, Gu, -0.01, SEX)
    lowest = float(str(error.value).split("possible is ")[1].split(". ")[0])
    assert lowest == pytest.approx(general(Gu, None, SEX)[1], abs=1.1e-6)
    assert sp.optimal_contributions(MERIT, Gu, lowest, SEX).coancestry <= lowest + 1e-8


@pytest.mark.parametrize("count", [10, 60, 150])
def test_upper_limits_may_leave_no_choice(count):
    merit = pd.Series(np.random.default_rng(1).normal(size=count), MARKERS.index[:count])
    even = PEDIGREE.submatrix(merit.index).to_numpy().mean() / 2
    with pytest.raises(ValueError, match=f"lowest possible is {even:.5f}"[:-1]):
        sp.optimal_contributions(merit, PEDIGREE, 0, upper=1 / count)


def test_every_dam_may_be_needed():
    upper = (SEX == "F") / (SEX == "F").sum() / 2 + (SEX == "M")
    plan = sp.optimal_contributions(MERIT, PEDIGREE, 0.08, SEX, upper)
    np.testing.assert_allclose(plan.contributions[SEX == "F"], upper[SEX == "F"], rtol=1e-12)
    assert plan.gain == pytest.approx(general(PEDIGREE, 0.08, SEX, upper)[0] @ MERIT, abs=1e-6)
    assert plan.frontier()["coancestry"][0] == pytest.approx(general(PEDIGREE, None, SEX, upper)[1])


def test_the_table_of_an_index_serves_as_merit():
    table = sp.selection_index(sp.mmes("yield ~ env", "id", data=sp.datasets.load("simulated_met")))
    plans = [sp.optimal_contributions(merit, PEDIGREE, 0.1) for merit in (table, table["index"])]
    pd.testing.assert_series_equal(*(plan.contributions for plan in plans))


def test_units_and_order_do_not_matter():
    plan = sp.optimal_contributions(MERIT, PEDIGREE, 0.1, SEX)
    tiny = sp.covariance(1e-6 * PEDIGREE.submatrix(IDS))
    other = sp.optimal_contributions((1e6 * MERIT[::-1]).to_frame(), tiny, 1e-7, SEX.to_dict())
    np.testing.assert_allclose(other.contributions[IDS], plan.contributions, atol=1e-6)


def test_ties_share_and_a_limit_may_name_a_few():
    unrelated = sp.covariance(np.eye(4), labels=list("abcd"))
    merit = {"a": 2, "b": 1, "c": 1, "d": 0}
    plan = sp.optimal_contributions(merit, unrelated, 0.5, upper={"a": 0.2})
    np.testing.assert_allclose(plan.contributions, [0.2, 0.4, 0.4, 0])
    assert sp.optimal_contributions(dict.fromkeys("abcd", 1), unrelated, 0.125).gain == pytest.approx(1)


def shares(matings):
    return pd.concat([matings["parent_1"], matings["parent_2"]]).value_counts(normalize=True)


def test_rounding_keeps_the_upper_limits_or_says_so():
    plan = sp.optimal_contributions(MERIT, PEDIGREE, 1, upper={MERIT.idxmax(): 0.39})
    assert plan.contributions[MERIT.idxmax()] == pytest.approx(0.39)
    assert shares(plan.matings(5))[MERIT.idxmax()] == 0.3
    with pytest.warns(sp.ModelWarning, match="2 of them exceed upper"):
        sp.optimal_contributions(MERIT, PEDIGREE, 1, upper=0.3).matings(1)
    with pytest.warns(sp.ModelWarning, match="coancestry of 0.[23].*0 of them"):
        sp.optimal_contributions(MERIT, PEDIGREE, 0.1).matings(1)


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("sex", [None, SEX])
@pytest.mark.parametrize("n", [10, 13, 20, 50])
def test_a_mating_list_keeps_the_limit_at_little_cost(matrix, sex, n):
    Gu = MATRICES[matrix]
    limit = general(Gu, None, sex, 0.2)[1] + 0.03
    plan = sp.optimal_contributions(MERIT, Gu, limit, sex, 0.2)
    c = shares(plan.matings(n))
    assert c @ Gu.submatrix(c.index) @ c / 2 <= limit + 1e-9 and c.max() <= 0.2
    assert 0 <= plan.gain - c @ MERIT[c.index] < 2 * MERIT.std() / n


@pytest.mark.filterwarnings("ignore:matings")
@pytest.mark.parametrize("sex", [None, SEX])
def test_no_other_pairing_is_less_inbred(sex):
    plan = sp.optimal_contributions(MERIT, PEDIGREE, 0.12, sex)
    matings = plan.matings(4)
    slots = [*matings["parent_1"], *matings["parent_2"]]
    assert (plan.contributions[slots] > 0).all()
    A = PEDIGREE.submatrix(IDS).stack().to_dict()
    pairings = [list(zip(order[:4], order[4:])) for order in set(permutations(slots))]
    kind = (SEX if sex is not None else IDS.to_series()).to_dict()
    allowed = [pairs for pairs in pairings if all(kind[a] != kind[b] for a, b in pairs)]
    assert matings["coancestry"].sum() == pytest.approx(min(sum(A[pair] for pair in pairs) for pairs in allowed) / 2)


def test_a_lone_parent_is_selfed():
    matings = sp.optimal_contributions(MERIT, PEDIGREE, 1).matings(2)
    assert matings[["parent_1", "parent_2"]].to_numpy().tolist() == [[MERIT.idxmax()] * 2] * 2


def test_the_frontier_and_its_plot():
    plan = sp.optimal_contributions(MERIT, PEDIGREE, 0.1)
    table = plan.frontier()
    assert table["coancestry"].iloc[0] == pytest.approx(general(PEDIGREE, None)[1])
    assert table["gain"].iloc[-1] == pytest.approx(MERIT.max())
    for coancestry, gain, _ in table.to_numpy()[3:-1:4]:
        assert gain == pytest.approx(general(PEDIGREE, coancestry)[0] @ MERIT, abs=1e-5)
    curve, chosen = plan.plot_frontier().axes[0].lines
    np.testing.assert_array_equal(curve.get_ydata(), table["gain"])
    np.testing.assert_array_equal(chosen.get_xydata(), [[plan.coancestry, plan.gain]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"merit": MERIT.to_numpy()}, "indexed by id"),
        ({"merit": MERIT.mask(IDS == "L001")}, "L001"),
        ({"merit": MERIT.rename({"L001": "X"})}, "not in Gu"),
        ({"coancestry": "low"}, "must be a number"),
        ({"sex": SEX.mask(IDS == "L001")}, "is missing"),
        ({"sex": SEX.replace("M", "F")}, "two values"),
        ({"upper": 0.01}, "add up to 0.38"),
        ({"upper": 5}, "from 0 to 1"),
        ({"upper": {"l001": 0.1}}, "spell"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        sp.optimal_contributions(**{"merit": MERIT, "Gu": PEDIGREE, "coancestry": 0.1} | change)

import pickle

import formulaic
import numpy as np
import pandas as pd
import pytest

from sommerpy.design.fixed.formula import parse_fixed
from sommerpy.design.functions import model_scope


@pytest.fixture
def data():
    rng, n = np.random.default_rng(0), 96
    cell = rng.permutation(n)
    return pd.DataFrame(
        {
            "y": rng.uniform(1, 9, n),
            "a": np.array(list("pqr"))[cell % 3],
            "b": np.array(list("stuv"))[cell // 3 % 4],
            "k": cell // 12 % 2 + 7,
            "x": rng.uniform(1, 3, n),
            "z": rng.normal(size=n),
        }
    )


def design(text, data, **context):
    scope = model_scope(data, context)
    formula = parse_fixed(text, scope)
    return formula.design(data.assign(**scope.table.added).reset_index(drop=True))


RIGHT_SIDES = [
    "1",
    "a",
    "0 + a",
    "x - 1 + a",
    "a * b",
    "b:a",
    "0 + a:b",
    "a / b",
    "a:x",
    "a:x + b:a",
    "a:x + a:b",
    "a * x + z",
    "x:z + a:b:C(k) + a",
    "(a + b + x)**2",
    "a * b * C(k)",
    "C(a, Treatment('q')) * C(b, Sum)",
    "C(a, contr.helmert) + C(b, contr.poly)",
    "0 + C(a, contr.sum)",
    "C(a, levels=['r', 'p', 'q'])",
    "a:poly(x, 2) + scale(z)",
    "bs(x, df=4) + center(z)",
    "0 + cr(x, df=3)",
    "np.log(x) + I(x ** 2) + {x * z}",
]


@pytest.mark.parametrize("right", RIGHT_SIDES)
def test_columns_and_new_rows_are_those_of_formulaic(data, right):
    expected = formulaic.model_matrix(right, data)
    fixed = pickle.loads(pickle.dumps(design(f"y ~ {right}", data)))
    assert fixed.names == tuple(expected.columns)
    np.testing.assert_allclose(fixed.X.toarray(), expected, atol=1e-14)
    assert [list(term.columns) for term in fixed.terms] == list(expected.model_spec.term_indices.values())
    assert all(np.array_equal(term.full_columns, term.columns) for term in fixed.terms)
    rows, reasons = fixed.rows(data.iloc[[5, 2, 2]])
    np.testing.assert_allclose(rows.toarray(), expected.iloc[[5, 2, 2]], atol=1e-14)
    assert list(reasons) == [None] * 3


def test_no_fixed_effects(data):
    fixed = design("y ~ 0", data)
    assert fixed.X.shape == (96, 0) and fixed.terms == () and fixed.rows(data[:3])[0].shape == (3, 0)


def test_awkward_names(data):
    odd = data.rename(columns={"y": "yield", "a": "C", "x": "plant.height", "z": "soil pH", "b": "class"})
    text = "log(yield) ~ C + C(k) + class + log(plant.height) + I(`soil pH`^2) + `soil pH`"
    scope = model_scope(odd, {"C": 1, "log": print, "k": np.zeros(96)})
    formula = parse_fixed(text, scope)
    assert formula.response_columns == ("yield",) and scope.used == {}
    np.testing.assert_allclose(formula.response(odd).values, np.log(data["y"]))
    fixed = formula.design(odd)
    assert [term.label for term in fixed.terms][1:] == [
        "C",
        "C(k)",
        "class",
        "log(plant.height)",
        "I(`soil pH`^2)",
        "soil pH",
    ]
    expected = formulaic.model_matrix("a + C(k) + b + log(x) + I(z**2) + z", data)
    np.testing.assert_allclose(fixed.X.toarray(), expected)


def test_the_callers_function_may_share_a_name_with_one_of_random(data):
    fixed = design("y ~ 0 + leg(x)", data, leg=np.square)
    np.testing.assert_allclose(fixed.X.toarray()[:, 0], data["x"] ** 2)


def test_attributes_of_columns(data):
    dated = data.assign(day=pd.to_datetime("2020-" + data["k"].astype(str) + "-01"))
    fixed, plain = design("y ~ C(day.dt.month) + a.str.upper()", dated), design("y ~ C(k) + a", data)
    assert fixed.names[1:3] == ("C(day.dt.month)[T.8]", "a.str.upper()[T.Q]")
    np.testing.assert_array_equal(fixed.rows(dated)[0].toarray(), plain.X.toarray())


def test_roles_of_columns(data):
    fixed = design("y ~ factor(k) + a:log(x) + I(z > 0) + k:z", data)
    assert {name: list(levels) for name, levels in fixed.factors.items()} == {"k": [7, 8], "a": list("pqr")}
    assert fixed.covariates == pytest.approx({"x": data["x"].mean(), "z": data["z"].mean()})
    assert [term.variables for term in fixed.terms] == [set(), {"k"}, {"z"}, {"a", "x"}, {"k", "z"}]
    assert design("y ~ . - b", data).names == design("y ~ a + k + x + z", data).names


@pytest.mark.parametrize(
    "types",
    [
        {"a": "string", "k": "Int64", "x": "Float64"},
        {"a": object, "k": object, "x": object},
        {"a": pd.CategoricalDtype(["none", "p", "q", "r"], ordered=True), "k": "int8"},
        {"a": "string[pyarrow]", "k": "int64[pyarrow]", "x": "double[pyarrow]"},
        {"k": float},
    ],
)
def test_types_do_not_matter(data, types):
    if "pyarrow" in str(types):
        pytest.importorskip("pyarrow")
    text = "y ~ a * C(k) + log(x) + x:I(k^3) + I(a == 'q'):z"
    plain, fixed = design(text, data), design(text, data.astype(types))
    assert fixed.names == plain.names
    np.testing.assert_allclose(fixed.X.toarray(), plain.X.toarray())
    np.testing.assert_allclose(plain.rows(data.astype(types))[0].toarray(), plain.X.toarray())


@pytest.mark.parametrize("dtype", [bool, "boolean", object])
def test_booleans_are_factors(data, dtype):
    fixed = design("y ~ wet", data.assign(wet=(data["z"] > 0).astype(dtype)))
    assert fixed.names == ("Intercept", "wet[T.True]")
    np.testing.assert_array_equal(fixed.rows(pd.DataFrame({"wet": [True, False]}))[0].toarray(), [[1, 1], [1, 0]])


def test_outside_vectors_follow_their_rows(data):
    shuffled, scores = data.sample(frac=1, random_state=1), np.random.default_rng(1).normal(size=(96, 2))
    context = {"v": data["x"], "scores": scores, "other": data.assign(y=np.nan), "power": 2, "unused": 0}
    scope = model_scope(shuffled, context)
    formula = parse_fixed("y ~ I(v^power) + scores + other['z']", scope)
    assert set(scope.used) == {"v", "scores", "power", "other['z']"}
    kept = shuffled.assign(**scope.table.added)[10:].reset_index(drop=True)
    expected = np.c_[np.ones(86), kept["x"] ** 2, scores[10:], kept["z"]]
    np.testing.assert_allclose(formula.design(kept).X.toarray(), expected)
    again = parse_fixed("y ~ I(v^power) + scores + other['z']", model_scope(kept, scope.used))
    np.testing.assert_allclose(again.design(kept).X.toarray(), expected)


def test_new_rows_match_by_value_and_give_reasons(data):
    fixed = design("y ~ C(k) + log(x)", data)
    new = pd.DataFrame({"k": ["8", 8.0, 7, 9, None, 7], "x": [1, 1, 1, 1, 1, -1]}, index=[0] * 6)
    rows, reasons = fixed.rows(new)
    np.testing.assert_array_equal(rows.toarray(), [[1, 1, 0], [1, 1, 0], [1, 0, 0], *[[0, 0, 0]] * 3])
    assert list(reasons[3:]) == ["unseen level 9 of C(k)", "missing value of k", "log(x) is infinite or undefined"]
    assert list(reasons[:3]) == [None] * 3
    assert fixed.rows(new[:0])[0].shape == (0, 3)
    with pytest.raises(ValueError, match="needs 'x'"):
        fixed.rows(new[["k"]])
    with pytest.raises(ValueError, match="'x' must hold numbers.*'tall'"):
        fixed.rows(new.assign(x="tall"))


@pytest.mark.parametrize("term", ["I(x - x.mean())", "I(x / np.max(x))", "pd.cut(x, 3)"])
def test_a_transform_that_forgets_its_training_data_is_not_predicted(data, term):
    fixed = design(f"y ~ {term}", data, pd=pd)
    with pytest.raises(ValueError, match="depends on the other records"):
        fixed.rows(data[:5])


def test_binomial_response():
    data = pd.DataFrame({"s": [0, 2, 5], "f": [4, 2, 0], "n": [4, 4, 5]})
    for left in ("binm(s, f)", "binm(s, trials=n)", "binm(successes=s, failures=n - s)"):
        response = parse_fixed(f"{left} ~ 1", model_scope(data, {})).response(data)
        np.testing.assert_array_equal([response.values, response.trials], [[0, 0.5, 1], [4, 4, 5]])
    np.testing.assert_array_equal(
        parse_fixed("binm(s, trials=10) ~ 1", model_scope(data, {})).response(data).values, [0, 0.2, 0.5]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ heigth", "Did you mean 'height'"),
        ("yield ~ a", "no column 'yield'"),
        ("y ~ scale", "no column 'scale'"),
        ("y ~ scael(x)", "Did you mean 'scale'"),
        ("y ~ poly(x, degre=2)", "degre"),
        ("y ~ x + (1|a)", "random='~ a'"),
        ("y ~ (1 | a/b)", r"random='~ a \+ a:b'"),
        ("y ~ (x | a)", r"vsm\(usm\(cbind\(1, x\)\), ism\(a\)\)"),
        ("y ~ x | a", "random="),
        ("y ~ a:offset(x)", "a term of its own"),
        ("y ~ a - offset(x)", "a term of its own"),
        ("y ~ I(2 * offset(x))", "a term of its own"),
        ("y ~ offset(a)", "one number for each record"),
        ("y ~ offset(log(z))", "infinite or undefined"),
        ("y ~ C(overlay(a, b))", "cannot be computed with"),
        ("y ~ I(x * at(a, 'p'))", "cannot be computed with"),
        ("y ~ at(a, c()):x", "one or more levels"),
        ("y ~ at(a, c('p', 'p')):x", "each once"),
        ("y ~ at(a, p):x", "no variable 'p'"),
        ("y ~ at(a, 'p':x", "bracket is not closed"),
        ("y ~ at(units):x", "a level for each record"),
        ("y ~ at(a, short[0]):x", "from 1 to 5"),
        ("y ~ overlai(a, b)", "Did you mean 'overlay'"),
        ("y ~ usm(a)", "belong in random="),
        ("y ~ dsumm(units, a)", "belongs in rcov="),
        ("cbind(y, x) ~ a", "stackTraits"),
        ("y + x ~ a", "one response"),
        ("~ a", "needs a response"),
        ("y ~ a b", "cannot be read.*a.*b"),
        ("y ~ log(x", "cannot be read"),
        ("y ~ 2:x", "constant"),
        ("y ~ y + x", "both sides"),
        ("y ~ log(z)", r"log\(z\) is infinite or undefined for \d+ of the 96"),
        ("y ~ log(a)", "'a' does not hold numbers"),
        ("y ~ C(a, levels=['p', 'q'])", "lacks 'r'"),
        ("y ~ C(a, Treatment('w'))", "The levels are 'p'"),
        ("y ~ C(a, 'q')", "Treatment"),
        ("y ~ short", "one value for each record"),
        ("y ~ day", r"C\(day\)"),
        ("y ~ Intercept", "two columns named 'Intercept'"),
        ("a ~ x", "must hold numbers"),
        ("I(1 / (k - 7)) ~ x", "infinite"),
        ("height ~ x", "in every record"),
        ("binm(k) ~ x", "exactly one"),
        ("binm(k, trials=7) ~ x", "8 of 7"),
        ("binm(x, k) ~ a", "whole numbers"),
        ("y ~ binm(k, k)", "is a response"),
    ],
)
def test_errors(data, text, message):
    data = data.assign(height=1.0, Intercept=data["x"], day=pd.Timestamp("2020-01-01"))
    with pytest.raises(ValueError, match=message):
        formula = parse_fixed(text, model_scope(data, {"short": np.arange(5)}))
        formula.response(data), formula.design(data)

import numpy as np
import pandas as pd
import pytest

from sommerpy.formula.arguments import as_list, bind, evaluate
from sommerpy.formula.parser import MAX_DEPTH, MAX_LENGTH, parse
from sommerpy.formula.terms import parse_terms


@pytest.mark.parametrize(
    "text, labels",
    [
        ("~ a + b:c", ["a", "b:c"]),
        ("a", ["a"]),
        ("  ~yield+plant.height\n + `a + b`", ["yield", "plant.height", "`a + b`"]),
        (
            "vsm( atm(e, levs='a+b)'), ism(id), sigma2=1 + 2 ) + année",
            ["vsm( atm(e, levs='a+b)'), ism(id), sigma2=1 + 2 )", "année"],
        ),
        ("(a + b) + (c)", ["a", "b", "c"]),
        ("`a b` + `ab`", ["`a b`", "`ab`"]),
    ],
)
def test_a_label_is_the_text_as_written(text, labels):
    assert [term.text for term in parse_terms(text, "random")] == labels


@pytest.mark.parametrize(
    "text, value",
    [
        ("c(1, 2L, .5, 1e-3)", [1, 2, 0.5, 0.001]),
        ("[TRUE, False, NULL, None,]", [True, False, None, None]),
        ("(10, 8)", [10, 8]),
        ("(10,)", [10]),
        ("[[1, 0], [0, 1]]", [[1, 0], [0, 1]]),
        ("c(c(1, 2), rep(0, 2), 3:1)", [1, 2, 0, 0, 3, 2, 1]),
        ("-1:1", [-1, 0, 1]),
        ("1 - 2 * 3 / 4 - k", -7.5),
        ("c(a=1, 'b c'=2)", {"a": 1, "b c": 2}),
        (r"'it\'s'", "it's"),
    ],
)
def test_values_in_both_spellings(text, value):
    assert evaluate(parse(text), {"k": 7}.get) == value


@pytest.mark.parametrize(
    "text, message",
    [
        ("(1|id)", "Write id."),
        ("a + (1 | b/c)", "Write b + b:c."),
        ("(x | id)", "vsm(usm(cbind(1, x)), ism(id))"),
        ("(0 + x | id)", "vsm(ism(cbind(x)), ism(id))"),
        ("(1 + x || id)", "vsm(dsm(cbind(1, x)), ism(id))"),
        ("a * b", "a + b + a:b"),
        ("a / b", "a + a:b"),
        ("a - 1", "Join terms with +"),
        ("~ 1", "Name a column"),
        ("vsm(ism(a)) + vsm( ism(a) )", "repeats"),
        ("y ~ a", "nothing may stand before ~"),
        ("", "the text ends"),
        ("a +", "the text ends"),
        ("vsm(ism(a)", "bracket is not closed"),
        ("vsm(a]", "expected a comma or )"),
        ("atm(e, 'a)", "quote is not closed"),
        ("plant height", "back-quotes"),
        ("f(a=1, a=2)", "given twice"),
        ("__import__('os').getcwd()", "Cannot read"),
        ("(" * (MAX_DEPTH + 1) + "a" + ")" * (MAX_DEPTH + 1), "nested more than"),
        (" + ".join(f"a{i}" for i in range(501)), "501 terms"),
        pytest.param("a" * (MAX_LENGTH + 1), "the limit is", id="long"),
        (["a"], "must be text"),
    ],
)
def test_errors_say_what_to_write(text, message):
    with pytest.raises(ValueError) as error:
        parse_terms(text, "random")
    assert message in str(error.value)


def test_a_syntax_error_points_at_its_place():
    with pytest.raises(ValueError) as error:
        parse("~ block + vsm(ism(a$b))")
    _, line, pointer = str(error.value).splitlines()
    assert line[pointer.index("^")] == "$"


def test_long_flat_input_does_not_recurse():
    assert evaluate(parse("-" * 5000 + "1" + "+1" * 5000), {}.get) == 5001
    assert parse("(" * MAX_DEPTH + "a" + ")" * MAX_DEPTH).name == "a"


@pytest.mark.parametrize("text", ["1:1e9", "rep(rep(1, 1e4), 1e4)", "rep([1:1000], 1000)", "1/0", "open('f')", "9^9^9"])
def test_values_that_are_refused(text):
    with pytest.raises(ValueError, match="a formula may make|divides by zero|cannot be computed"):
        evaluate(parse(text), {}.get)


@pytest.mark.parametrize(
    "kind", [list, tuple, np.array, pd.Index, pd.Categorical, lambda v: pd.Series(v, [3, 2, 1, 0])]
)
@pytest.mark.parametrize(
    "text, letters",
    [
        ("v[2]", "b"),
        ("v[[2]]", "b"),
        ("v[1:3]", "abc"),
        ("v[c(4, 1, 1)]", "daa"),
        ("v[-1]", "bcd"),
        ("v[-c(1, 3)]", "bd"),
        ("v[-(1:3)]", "d"),
        ("v[(k + 1):4]", "cd"),
        ("v[c(TRUE, FALSE, FALSE, TRUE)]", "ad"),
        ("c(v[4], v[1:2])[-2]", "db"),
    ],
)
def test_indexing_is_that_of_r(kind, text, letters):
    assert as_list(evaluate(parse(text), {"v": kind(list("abcd")), "k": 2}.get)) == list(letters)


def test_an_indexed_number_is_single_and_a_series_keeps_its_labels():
    lookup = {"v": pd.Series({"a": 1.0, "b": 4.0})}.get
    assert evaluate(parse("-v[2] / 2"), lookup) == -2
    assert evaluate(parse("v[2:1]"), lookup).to_dict() == {"b": 4, "a": 1}


@pytest.mark.parametrize(
    "text, message",
    [
        *((text, "from 1 to 3") for text in ["v[0]", "v[0:2]", "v[4]", "v[-4]", "v[1.5]", "v['a']", "v[NULL]"]),
        ("v[c(-1, 2)]", "mixes"),
        ("v[TRUE]", "for each of the 3"),
        *((text, "only a vector") for text in ["v[]", "v[1, 2]", "M[1]", "c(a=1)[1]"]),
        ("v[:2]", "Cannot read"),
    ],
)
def test_indices_that_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        evaluate(parse(text), {"v": list("abc"), "M": np.eye(2)}.get)


def test_binding_follows_r_and_ignores_nothing():
    bound = bind(parse("f(x=a, 2, at.var=b)"), ["x", "k", "at_var"])
    assert {name: node.text for name, node in bound.items()} == {"x": "a", "k": "2", "at_var": "b"}
    for text, message in [("f(a, rh=1)", "Did you mean 'rho'"), ("f(a, 1, 2)", "no place"), ("f(rho=1)", "needs")]:
        with pytest.raises(ValueError, match=message):
            bind(parse(text), ["x", "rho"], required=1)

"""The summary of a fit, as text, HTML and LaTeX."""

from __future__ import annotations

import re
from html import escape

import pandas as pd
from statsmodels.iolib import summary2

MOST_ROWS = 60
ROWS_OF_LONG_TABLE = 20
NUMBER = "{:.5g}".format
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row these would be arguments of the line break before it
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Summary(summary2.Summary):
    """statsmodels' summary, with `tables` kept as numbers and every label escaped in HTML and LaTeX."""

    def __init__(self, title: str, facts: dict[str, object], tables: dict[str, pd.DataFrame], notes: list[str]) -> None:
        super().__init__()
        self.title = title
        self._headings = ["", *tables]
        self.add_df(pd.Series(facts, dtype=object).to_frame(""), header=False, align="l")
        for table in tables.values():
            self.add_df(table, index=not isinstance(table.index, pd.RangeIndex))
        for note in notes:
            self.add_text(note)

    def _rendered(self, method: str) -> list[tuple[str, str]]:
        style = {"float_format": NUMBER, "na_rep": ""}
        return [
            (
                heading,
                getattr(table, method)(
                    index=shown["index"], header=shown["header"], max_rows=_most_rows(table), **style
                ),
            )
            for heading, table, shown in zip(self._headings, self.tables, self.settings)
            if len(table)
        ]

    def as_text(self) -> str:
        facts = self.tables[0].iloc[:, 0]
        width = max(map(len, facts.index))
        opening = "\n".join([self.title, *(f"{name:<{width}}  {value}" for name, value in facts.items())])
        tables = [f"{heading}\n{text}" for heading, text in self._rendered("to_string")[1:]]
        return "\n\n".join(filter(None, [opening, *tables, "\n".join(self.extra_txt)]))

    def as_html(self) -> str:
        tables = [f"<h4>{escape(heading)}</h4>{html}" for heading, html in self._rendered("to_html")]
        notes = [f"<p>{escape(note)}</p>" for note in self.extra_txt]
        return "\n".join([f"<h3>{escape(self.title)}</h3>", *tables, *notes])

    def as_latex(self, label: str = "") -> str:
        """One table environment, which needs the booktabs package."""
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex(self.title)}}}"]
        if label:
            lines.append(rf"\label{{{label}}}")
        for heading, table, shown in zip(self._headings, self.tables, self.settings):
            if len(table):
                lines += [rf"\par\medskip {_latex(heading)}\par", *_tabular(table, shown["index"], shown["header"])]
        lines += [rf"\par {_latex(note)}" for note in self.extra_txt]
        return "\n".join([*lines, r"\end{table}"])

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def _repr_latex_(self) -> None:
        """Notebooks show the HTML."""


def _most_rows(table: pd.DataFrame) -> int:
    return MOST_ROWS if len(table) <= MOST_ROWS else ROWS_OF_LONG_TABLE


def parameter_tables(varcomp: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By heading. If the rows are too many to read, those of each large term are told by their kinds."""
    if len(varcomp) <= MOST_ROWS:
        return {"Covariance parameters": varcomp}
    is_large = varcomp.groupby("term")["term"].transform("size") > ROWS_OF_LONG_TABLE
    large = varcomp[is_large]
    kind = large["parameter"].map(_kind)
    by_kind = large.assign(parameter=kind, boundary=large["status"] == "boundary").groupby(
        ["term", "parameter"], sort=False
    )
    digest = by_kind.agg(
        count=("estimate", "size"),
        min=("estimate", "min"),
        median=("estimate", "median"),
        max=("estimate", "max"),
        median_se=("std_error", "median"),
        boundary=("boundary", "sum"),
    )
    return {
        "Covariance parameters": varcomp[~is_large].dropna(axis=1, how="all").reset_index(drop=True),
        "Covariance parameters of large terms, by kind (each is in varcomp)": digest.reset_index(),
    }


def _kind(parameter: str) -> str:
    """A parameter's name without the labels of its levels.

    >>> [_kind(name) for name in ("variance[E1]", "loading[E1,F2]", "rho[ar1m(row)]")]
    ['variance', 'loading[F2]', 'rho[ar1m(row)]']
    """
    name, _, levels = parameter.partition("[")
    if name.endswith("loading") and (factor := re.search(r",(F\d+)\]", levels)):
        return f"{name}[{factor[1]}]"
    names_its_factor = re.fullmatch(r"\w+m\(.*\)\]", levels)
    return parameter if names_its_factor else name


def _latex(cell: object) -> str:
    if pd.isna(cell):
        return ""
    return NUMBER(cell) if isinstance(cell, float) else str(cell).translate(LATEX_ESCAPES)


def _tabular(table: pd.DataFrame, has_index: bool, has_header: bool) -> list[str]:
    """pandas would need Jinja2 for this."""
    if has_index:
        table = table.reset_index(names=" ")
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in table.dtypes)
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in [table.columns, *table.itertuples(index=False)])
    head = [header, r"\midrule"] if has_header else []
    return [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *head, *rows, r"\bottomrule", r"\end{tabular}"]

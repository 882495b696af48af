"""The summary of a fit, as text and as HTML."""

from __future__ import annotations

from html import escape

import pandas as pd
from statsmodels.iolib import summary2

MOST_ROWS = 60


class Summary(summary2.Summary):
    """statsmodels' summary, with `tables` kept as numbers and every label escaped in HTML."""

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
        style = {"float_format": "{:.5g}".format, "na_rep": "", "max_rows": MOST_ROWS}
        return [
            (heading, getattr(table, method)(index=shown["index"], header=shown["header"], **style))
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

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def _repr_latex_(self) -> None:
        """Notebooks show the HTML."""

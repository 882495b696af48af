"""Small example data sets: two published field trials, and two simulated breeding programmes."""

from pathlib import Path

import pandas as pd

from sommerpy.base.messages import few, suggestion

INDEX_COLUMNS = {
    "oats": None,
    "wheat": None,
    "simulated_met": None,
    "simulated_pedigree": None,
    "simulated_markers": "id",
    "inbred_plots": None,
    "inbred_markers": "line",
    "inbred_map": "marker",
}


def load(name: str) -> pd.DataFrame:
    """An example data set, as a new frame.

    Parameters
    ----------
    name : str
        - "oats": Yates's split plot, with block, variety, nitrogen and yield.
        - "wheat": Stroup's Nebraska trial, with block, variety, row, column, latitude, longitude and yield.
        - "simulated_met": six environments, with env, rep, row, column, id, yield and protein.
        - "simulated_pedigree": id, sire and dam of those lines and their founders.
        - "simulated_markers": 300 markers of 150 lines, indexed by id. Twenty of the lines are in no trial.
        - "inbred_plots": nine trials of inbred lines, with trial, year, location, rep, row, column, line, yield and
          protein. One yield is wrong on purpose.
        - "inbred_markers": 200 markers of 204 lines, indexed by line. The 48 of cohort D are in no trial.
        - "inbred_map": chromosome and position in cM, indexed by marker.

    Examples
    --------
    >>> load("oats").shape
    (72, 4)
    """
    names = list(INDEX_COLUMNS)
    if name not in names:
        listed = few(names, limit=len(names))
        raise ValueError(f"There is no data set named {name!r}.{suggestion(name, names)} The names are {listed}.")
    package = Path(__file__).parent
    # A wheel carries the folder inside the package. A checkout, installed as editable or not, has it alongside.
    folder = package / "data" if (package / "data").is_dir() else package.parent / "data"
    frame = pd.read_csv(folder / f"{name}.csv", index_col=INDEX_COLUMNS[name])
    return frame.copy()  # in one block, or pandas warns of fragmentation when a column is added to the markers

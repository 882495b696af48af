"""Small example data sets: two published field trials, and a simulated breeding programme."""

from pathlib import Path

import pandas as pd

from sommerpy.base.messages import few, suggestion

NAMES = ("oats", "wheat", "simulated_met", "simulated_pedigree", "simulated_markers")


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

    Examples
    --------
    >>> load("oats").shape
    (72, 4)
    """
    if name not in NAMES:
        raise ValueError(f"There is no data set named {name!r}.{suggestion(name, NAMES)} The names are {few(NAMES)}.")
    package = Path(__file__).parent
    # A wheel carries the folder inside the package. A checkout, installed as editable or not, has it alongside.
    folder = package / "data" if (package / "data").is_dir() else package.parent / "data"
    frame = pd.read_csv(folder / f"{name}.csv", index_col="id" if name == "simulated_markers" else None)
    return frame.copy()  # in one block, or pandas warns of fragmentation when a column is added to the markers

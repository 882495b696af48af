"""A data frame and parsed formulas to an immutable problem, with all the data checks."""

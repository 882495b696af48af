"""Structured linear mixed models, with the model language of sommer and the habits of statsmodels."""

import os

# OpenBLAS reads this as SciPy loads it. By default its idle threads spin for long, on the cores that ours need.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")

from sommerpy import datasets
from sommerpy.base.messages import ConvergenceWarning, ModelWarning
from sommerpy.breeding.contributions import optimal_contributions
from sommerpy.breeding.crossing import crosses
from sommerpy.breeding.gwas import gwas
from sommerpy.breeding.lr import lr_validation
from sommerpy.breeding.many import fit_many
from sommerpy.breeding.markers import marker_effects
from sommerpy.breeding.report import plot_stability
from sommerpy.breeding.selection import factor_selection, selection_index, selection_response
from sommerpy.breeding.sketch import reml_exact, reml_sketch
from sommerpy.breeding.stages import second_stage, two_stage
from sommerpy.breeding.validation import cross_validate
from sommerpy.control import mmes_control
from sommerpy.design.stack import stackTraits
from sommerpy.design.terms.splines import spl2Dmats
from sommerpy.glmm.families import Censored, Ordinal, familym
from sommerpy.linalg.randomised.conjugate import pcg
from sommerpy.linalg.randomised.low_rank import effective_dim, nystrom, nystrom_precond, rpchol
from sommerpy.linalg.randomised.traces import trace_est
from sommerpy.model import MixedModel, load, mmes
from sommerpy.relationship.apy import APY
from sommerpy.relationship.given import covariance, precision
from sommerpy.relationship.h_mat import H_mat
from sommerpy.relationship.lazy import grm_matrix, kernel_matrix
from sommerpy.relationship.markers import A_mat, D_mat, E_mat
from sommerpy.relationship.pedigree import pedigree
from sommerpy.relationship.simulate import sim_genomic
from sommerpy.relationship.trimming import trim_pedigree
from sommerpy.relationship.verification import check_genotypes
from sommerpy.results.inference import anova
from sommerpy.results.mixed import MixedModelResults

__version__ = "0.1.0"

__all__ = [
    "APY",
    "A_mat",
    "Censored",
    "ConvergenceWarning",
    "D_mat",
    "E_mat",
    "H_mat",
    "MixedModel",
    "MixedModelResults",
    "ModelWarning",
    "Ordinal",
    "anova",
    "check_genotypes",
    "covariance",
    "cross_validate",
    "crosses",
    "datasets",
    "effective_dim",
    "factor_selection",
    "familym",
    "fit_many",
    "grm_matrix",
    "gwas",
    "kernel_matrix",
    "load",
    "lr_validation",
    "marker_effects",
    "mmes",
    "mmes_control",
    "nystrom",
    "nystrom_precond",
    "optimal_contributions",
    "pcg",
    "pedigree",
    "plot_stability",
    "precision",
    "reml_exact",
    "reml_sketch",
    "rpchol",
    "second_stage",
    "selection_index",
    "selection_response",
    "sim_genomic",
    "spl2Dmats",
    "stackTraits",
    "trace_est",
    "trim_pedigree",
    "two_stage",
]

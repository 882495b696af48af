"""Structured linear mixed models, with the model language of sommer and the habits of statsmodels."""

from sommerpy import datasets
from sommerpy.breeding.gwas import gwas
from sommerpy.breeding.many import fit_many
from sommerpy.breeding.markers import marker_effects
from sommerpy.breeding.selection import factor_selection, selection_index
from sommerpy.breeding.stages import two_stage
from sommerpy.breeding.validation import cross_validate
from sommerpy.control import mmes_control
from sommerpy.design.splines import spl2Dmats
from sommerpy.design.stack import stackTraits
from sommerpy.linalg.conjugate import pcg
from sommerpy.linalg.low_rank import effective_dim, nystrom, nystrom_precond, rpchol
from sommerpy.linalg.traces import trace_est
from sommerpy.messages import ConvergenceWarning, ModelWarning
from sommerpy.model import MixedModel, mmes
from sommerpy.relationship.apy import APY
from sommerpy.relationship.known import covariance, precision
from sommerpy.relationship.lazy import grm_matrix, kernel_matrix
from sommerpy.relationship.markers import A_mat, D_mat, E_mat
from sommerpy.relationship.pedigree import pedigree
from sommerpy.relationship.simulate import sim_genomic
from sommerpy.relationship.single_step import H_mat
from sommerpy.results import MixedModelResults
from sommerpy.results_inference import anova
from sommerpy.saving.fits import load
from sommerpy.sketched import reml_exact, reml_sketch

__version__ = "0.1.0"

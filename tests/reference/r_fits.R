# Fits the example data with lme4 and nlme, and writes r_fits.json for tests/test_fits.py.
# From the root of the repository: Rscript tests/reference/r_fits.R

library(lme4)
library(nlme)

read <- function(name) read.csv(file.path("data", paste0(name, ".csv")), stringsAsFactors = TRUE)
oats <- read("oats")
wheat <- read("wheat")
met <- read("simulated_met")

# Far tighter than the defaults, so that R's stopping rules add next to nothing to the tests' tolerances.
tight_lmer <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-12))
tight_lme <- lmeControl(opt = "optim", msTol = 1e-15, msMaxIter = 1000)

# `covariances` has an entry for each term, the residual last: a variance, a matrix, or the term's parameters.
# `blups` has a table for each random term. It is stored with a row for each coordinate.
record <- function(fit, covariances, blups = list()) {
  fixed <- if (inherits(fit, "gls")) coef(fit) else fixef(fit)
  list(
    llf = as.numeric(logLik(fit)),
    covariances = unname(covariances),
    params = as.list(fixed),
    bse = I(unname(sqrt(diag(as.matrix(vcov(fit)))))),
    blups = unname(lapply(blups, function(table) list(levels = rownames(table), values = t(unname(table)))))
  )
}

# lme4 sorts the terms by size. `groups` lists them in the order of the formula.
by_lmer <- function(fit, groups) {
  random <- lapply(VarCorr(fit)[groups], function(sigma) drop(matrix(sigma, nrow(sigma))))
  record(fit, c(random, sigma(fit)^2), ranef(fit)[groups])
}

# The variance, and then the correlation or the range.
correlated_residual <- function(fit) unname(c(sigma(fit)^2, coef(fit$modelStruct$corStruct, unconstrained = FALSE)))

fits <- list()

split_plot <- yield ~ variety + nitrogen + (1 | block) + (1 | block:variety)
strata <- c("block", "block:variety")
fits$split_plot <- by_lmer(lmer(split_plot, oats, control = tight_lmer), strata)
fits$split_plot_ml <- by_lmer(lmer(split_plot, oats, REML = FALSE, control = tight_lmer), strata)
fits$weights <- by_lmer(lmer(split_plot, oats, weights = 1 + 5 * nitrogen, control = tight_lmer), strata)

fit <- lmer(yield ~ protein + (1 | id) + (1 | env) + (1 | env:id), met, control = tight_lmer)
fits$crossed <- by_lmer(fit, c("id", "env", "env:id"))

fit <- lmer(yield ~ env + row + (row | env:column), met, control = tight_lmer)
fits$random_slope <- by_lmer(fit, "env:column")

fit <- lme(yield ~ env, met, ~ 1 | id, weights = varIdent(form = ~ 1 | env), control = tight_lme)
ratios <- coef(fit$modelStruct$varStruct, unconstrained = FALSE, allCoef = TRUE)
deviations <- sigma(fit) * ratios[levels(met$env)]
fits$heterogeneous <- record(fit, list(getVarCov(fit)[1, 1], diag(deviations^2)), list(ranef(fit)))

fit <- lme(yield ~ 1, met, ~ 1 | env, corAR1(form = ~ row | env / column), control = tight_lme)
fits$ar1 <- record(fit, list(getVarCov(fit)[1, 1], correlated_residual(fit)), list(ranef(fit)))

# The wheat field has gaps, which count in the lag.
fit <- gls(yield ~ variety, wheat, corAR1(form = ~ column | row))
fits$ar1_with_gaps <- record(fit, list(correlated_residual(fit)))

fit <- gls(yield ~ variety, wheat, corExp(form = ~ latitude + longitude))
fits$exponential <- record(fit, list(correlated_residual(fit)))

versions <- list(
  R = as.character(getRversion()),
  lme4 = as.character(packageVersion("lme4")),
  nlme = as.character(packageVersion("nlme"))
)
json <- jsonlite::toJSON(list(versions = versions, fits = fits), auto_unbox = TRUE, digits = I(12), pretty = TRUE)
writeLines(json, "tests/reference/r_fits.json")

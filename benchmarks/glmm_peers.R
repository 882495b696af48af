# lme4's side of glmm_study.py. Rscript glmm_peers.R JOB FILE prints a heritability for "animals", and else seconds.
suppressMessages(library(lme4))
arguments <- commandArgs(trailingOnly = TRUE)
job <- arguments[1]
data <- read.csv(arguments[2])

# The breeding values are T D^(1/2) u, with T the flow of genes. So independent effects u with that design have A.
pedigree_root <- function(data) {
  n <- nrow(data)
  bred <- which(data$sire > 0)
  halves <- sparseMatrix(rep(bred, 2), c(data$sire[bred], data$dam[bred]), x = 0.5, dims = c(n, n), triangular = TRUE)
  flow <- solve(Diagonal(n) - halves)
  sampling <- rep(1, n)
  for (round in 1:5) {  # one for each generation, as the parents' inbreeding settles
    variances <- as.vector(flow^2 %*% sampling)
    sampling[bred] <- 1 - (variances[data$sire[bred]] + variances[data$dam[bred]]) / 4
  }
  as(flow %*% Diagonal(x = sqrt(sampling)), "generalMatrix")
}

laplace_heritability <- function(data) {
  parts <- glFormula(score ~ 1 + (1 | id), data, binomial("probit"))
  parts$reTrms$Zt <- t(pedigree_root(data))
  deviance <- do.call(mkGlmerDevfun, parts)
  optimizeGlmer(deviance)
  deviance <- updateGlmerDevfun(deviance, parts$reTrms)
  variance <- optimizeGlmer(deviance, optimizer = "bobyqa", stage = 2, calc.derivs = FALSE)$par[1]^2
  variance / (1 + variance)
}

if (job == "animals") {
  cat(laplace_heritability(data))
} else {
  data$chick <- seq_len(nrow(data))
  ticks <- TICKS ~ factor(YEAR) + I(cHEIGHT / 100) + (1 | BROOD)
  fit <- switch(job,
    toenail = function() glmer(y ~ treatment * time + (1 | patient), data, binomial),
    ticks = function() glmer(ticks, data, poisson),
    ticks_by_chick = function() glmer(update(ticks, ~ . + (1 | chick)), data, poisson)
  )
  cat(median(replicate(16, system.time(fit())[["elapsed"]])[-1]))
}

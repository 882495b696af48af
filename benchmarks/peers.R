# Fits one job of peers.py, and prints the seconds that the fit took, then the variances.
#   Rscript peers.R PEER JOB FOLDER
arguments <- commandArgs(TRUE)
data <- read.csv(file.path(arguments[3], "data.csv"), stringsAsFactors = TRUE)
invisible(loadNamespace(arguments[1]))

if (arguments[1] == "rrBLUP") {
  G <- matrix(readBin(file.path(arguments[3], "G.bin"), "double", nrow(data)^2), nrow(data))
  seconds <- system.time(fit <- rrBLUP::mixed.solve(data$y, K = G))
  variances <- c(fit$Vu, fit$Ve)
} else {
  formulas <- list(
    crossed = y ~ nitrogen + (1 | variety) + (1 | trial) + (1 | site) + (1 | block),
    slopes = y ~ day + (day | id)
  )
  seconds <- system.time(fit <- lme4::lmer(formulas[[arguments[2]]], data))
  parts <- as.data.frame(lme4::VarCorr(fit))
  variances <- parts$vcov[is.na(parts$var2)]
}
cat(format(c(seconds[["elapsed"]], variances), digits = 12))

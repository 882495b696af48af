# Means on the scale of the response, by emmeans from glmer's fits. It writes r_means.json for tests/inference/response.
# From the root of the repository: Rscript tests/reference/r_means.R

library(lme4)
library(emmeans)

oats <- read.csv(file.path("data", "oats.csv"), stringsAsFactors = TRUE)
oats$filled <- oats$yield %/% 4

record <- function(formula, family) {
  fit <- glmer(formula, oats, family, nAGQ = 25, control = glmerControl("bobyqa", optCtrl = list(rhoend = 1e-10)))
  means <- emmeans(fit, "variety", type = "response")
  table <- as.data.frame(means)
  differences <- as.data.frame(pairs(regrid(means), adjust = "none"))
  list(
    estimate = table[[2]], std_error = table$SE, lower = table$asymp.LCL, upper = table$asymp.UCL,
    difference = differences$estimate, SED = differences$SE
  )
}

fixed <- ~ variety + factor(nitrogen) + (1 | block)
means <- list(
  Poisson = record(update(fixed, filled ~ .), poisson()),
  Logit = record(update(fixed, cbind(filled, 50 - filled) ~ .), binomial()),
  CLogLog = record(update(fixed, cbind(filled, 50 - filled) ~ .), binomial("cloglog"))
)
versions <- sapply(c("lme4", "emmeans"), function(name) as.character(packageVersion(name)), simplify = FALSE)
found <- list(versions = versions, means = means)
jsonlite::write_json(found, file.path("tests", "reference", "r_means.json"), auto_unbox = TRUE, digits = 8, pretty = TRUE)

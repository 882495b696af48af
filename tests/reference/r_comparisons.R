# Tukey's and Dunnett's p-values and letters, by emmeans and multcomp, for tests/inference/means.
# From the root of the repository: Rscript tests/reference/r_comparisons.R

library(lmerTest)
library(emmeans)
library(multcomp)

oats <- read.csv(file.path("data", "oats.csv"), stringsAsFactors = TRUE)
oats$nitrogen <- factor(oats$nitrogen)
wheat <- read.csv(file.path("data", "wheat.csv"), stringsAsFactors = TRUE)
gappy <- oats[seq_len(nrow(oats)) %% 7 != 0, ]
tight <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))

record <- function(fit, by, adjust) {
  means <- emmeans(fit, by, lmer.df = "satterthwaite")
  table <- as.data.frame(means)
  levels <- do.call(paste, table[by])
  ranked <- levels[order(-table$emmean)]
  differ <- summary(pairs(means, adjust = adjust))$p.value <= 0.05
  # The algorithm of multcomp's cld, on emmeans' tests
  shown <- multcomp:::insert_absorb(differ, comps = t(combn(levels, 2)), lvl_order = ranked, levels.x = ranked)
  list(
    levels = levels, tukey = summary(pairs(means, adjust = "tukey"))$p.value,
    ranked = ranked, letters = unname(shown$Letters[ranked])
  )
}

split_plot <- yield ~ variety * nitrogen + (1 | block / variety)
found <- list(
  balanced = record(lmer(split_plot, oats, control = tight), c("nitrogen", "variety"), "tukey"),
  gappy = record(lmer(split_plot, gappy, control = tight), c("nitrogen", "variety"), "tukey"),
  wheat = record(lm(yield ~ variety + factor(block), wheat), "variety", "none")
)

set.seed(1)
against_first <- glht(lm(yield ~ nitrogen + block + variety, gappy), mcp(variety = "Dunnett"))
found$dunnett <- as.numeric(summary(against_first, test = adjusted(abseps = 1e-8, maxpts = 1e7))$test$pvalues)
found$versions <- sapply(c("lmerTest", "emmeans", "multcomp"), function(name) format(packageVersion(name)), simplify = FALSE)
jsonlite::write_json(found, file.path("tests", "reference", "r_comparisons.json"), auto_unbox = TRUE, digits = 7)

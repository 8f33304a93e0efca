# Reads a table from the file that it is given, and fits it once for each line of its input.
suppressMessages(library(lme4))
rows <- read.csv(commandArgs(trailingOnly = TRUE))
rows$group <- factor(rows$group)
orders <- file("stdin", "r")
cat("ready\n")
while (length(readLines(orders, 1))) {
  fit <- glmer(y ~ x + treated + (1 | group), rows, binomial, nAGQ = 1)
  cat(format(c(fixef(fit), getME(fit, "theta"), sqrt(diag(vcov(fit))), -logLik(fit)), digits = 15), "\n")
}

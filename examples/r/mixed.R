# Fits a logistic mixed model in one request, and compares it with lme4's glmer. The data are lme4's cbpp: cases of a
# cattle disease in 15 herds (Lesnoff and others, 2004).
library(httr)
library(jsonlite)

url <- Sys.getenv("TAPEWIRE_URL", "http://127.0.0.1:8000")
key <- Sys.getenv("TAPEWIRE_API_KEY")
cbpp <- lme4::cbpp
X <- model.matrix(~ period, cbpp)

request <- list(
  # Minus the log of the joint density of the data and the herds' effects u.
  expr = "-sum(binomial_logit_lpmf(cases, size, X @ beta + u[herd])) - sum(normal_lpdf(u, 0, tau))",
  inputs = list(cases = cbpp$incidence, size = cbpp$size, X = X, herd = as.integer(cbpp$herd) - 1,  # from 0
                beta = numeric(ncol(X)), tau = unbox(1), u = numeric(nlevels(cbpp$herd))),
  wrt = c("beta", "tau"), lower = list(tau = unbox(0)),
  random = "u",  # integrated out by Laplace's approximation, as in glmer
  errors = TRUE
)
reply <- POST(paste0(url, "/v1/minimize?nonfinite=r"), body = toJSON(request, digits = I(17)),
              if (nzchar(key)) add_headers(Authorization = paste("Bearer", key)))
fit <- fromJSON(content(reply, "text", encoding = "UTF-8"))
if (http_error(reply)) stop(fit$code, ": ", fit$detail)
for (sentence in fit$warnings) warning(sentence)

# By default glmer finds the effects' modes loosely, which moves its estimates in the fourth digit.
theirs <- lme4::glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial,
                      control = lme4::glmerControl("bobyqa", tolPwrss = 1e-13))
both <- cbind(estimate = fit$solution$beta, lme4 = lme4::fixef(theirs),
              error = fit$std_errors$beta, lme4 = sqrt(diag(as.matrix(vcov(theirs)))))
both <- rbind(both, "sd of herds" = c(fit$solution$tau, lme4::getME(theirs, "theta"), fit$std_errors$tau, NA),
              "log-likelihood" = c(-fit$value, logLik(theirs), NA, NA))
print(both)
stopifnot(fit$converged, abs(both[, 1] - both[, 2]) < 1e-4, abs(both[1:4, 3] / both[1:4, 4] - 1) < 1e-3,
          abs(fit$solution$u - lme4::ranef(theirs)$herd[, 1]) < 1e-4)

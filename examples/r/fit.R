# Fits a logistic regression with optim, takes its standard errors from the Hessian, and compares both with glm.
library(httr)
library(jsonlite)

url <- Sys.getenv("TAPEWIRE_URL", "http://127.0.0.1:8000")
key <- Sys.getenv("TAPEWIRE_API_KEY")

tapewire <- function(method, path, ...) {
  # Without digits, jsonlite rounds to four decimals. With nonfinite=r, an infinity comes back as a number.
  reply <- VERB(method, paste0(url, path), query = list(nonfinite = "r"),
                body = if (...length()) toJSON(list(...), digits = I(17)),
                if (nzchar(key)) add_headers(Authorization = paste("Bearer", key)))
  answer <- fromJSON(content(reply, "text", encoding = "UTF-8"))
  if (http_error(reply)) stop(answer$code, ": ", answer$detail)
  answer
}

# The data go once, and stay in a context. One that is left behind ends after ttl_s idle seconds.
context <- paste0("/v1/contexts/", tapewire("POST", "/v1/contexts", ttl_s = 60)$id)
X <- model.matrix(~ wt + I(hp / 100), mtcars)
invisible({
  tapewire("POST", paste0(context, "/tensors"), id = "X", value = X)
  tapewire("POST", paste0(context, "/tensors"), id = "y", value = mtcars$am)
  tapewire("PUT", paste0(context, "/functions/loss"), params = "beta",
           expr = "eta = X @ beta; sum(softplus(eta) - y * eta)")
})

loss <- function(beta, ...) tapewire("POST", paste0(context, "/functions/loss/grad"), inputs = list(beta = beta), ...)

fit <- optim(numeric(ncol(X)), method = "BFGS", control = list(reltol = 1e-14, maxit = 500),
             fn = function(beta) loss(beta)$value,
             gr = function(beta) loss(beta, wrt = "beta")$gradients$beta)
hessian <- loss(fit$par, wrt = "beta", hessian = TRUE)$hessian$beta$beta
invisible(tapewire("DELETE", context))

ours <- cbind(estimate = fit$par, error = sqrt(diag(solve(hessian))))
theirs <- coef(summary(glm(am ~ wt + I(hp / 100), binomial, mtcars, epsilon = 1e-14)))[, 1:2]
print(cbind(ours, theirs))
stopifnot(fit$convergence == 0, abs(ours / theirs - 1) < 1e-6)

#!/usr/bin/env bash
# Uploads a CSV, and fits a Poisson failure rate to it by Newton's method. Needs curl and jq.
set -euo pipefail
shopt -s inherit_errexit
data=$(dirname "$0")/failures.csv

call() { # METHOD PATH [curl's options]
  local reply
  reply=$(curl -sS --fail-with-body -X "$1" "${TAPEWIRE_URL:-http://127.0.0.1:8000}$2" "${@:3}" \
    ${TAPEWIRE_API_KEY:+-H "Authorization: Bearer $TAPEWIRE_API_KEY"}) || { echo "$reply" >&2; return 1; }
  echo "$reply"
}

C=/v1/contexts/$(call POST /v1/contexts -d '{}' | jq -r .id)
trap 'call DELETE "$C" > /dev/null' EXIT

# Each column of numbers becomes a tensor, named by its heading. -d would drop the file's line ends.
call PUT "$C/columns" -H 'Content-Type: text/csv' --data-binary "@$data" > /dev/null
call PUT "$C/functions/loss" -d '{"params": ["a"], "expr": "sum(exp(a) * hours - a * failures)"}' > /dev/null

a=-2 # the logarithm of the rate
for _ in {1..8}; do
  a=$(call POST "$C/functions/loss/grad" -d "{\"inputs\": {\"a\": $a}, \"wrt\": [\"a\"], \"hessian\": true}" |
    jq --argjson a "$a" '$a - .gradients.a / .hessian.a.a')
done

# The likeliest rate is all the failures over all the hours.
awk -F, -v a="$a" 'NR > 1 { hours += $2; failures += $3 } END {
  printf "%.9f failures an hour; the closed form gives %.9f\n", exp(a), failures / hours
  exit !((exp(a) - failures / hours) ^ 2 < 1e-24) }' "$data"

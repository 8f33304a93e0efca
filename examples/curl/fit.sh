#!/usr/bin/env bash
# Uploads a CSV, and fits a four-parameter dose-response curve to it. Needs curl and jq.
# The data are run 1 of R's DNase, an ELISA assay from Davidian and Giltinan (1995).
set -euo pipefail
shopt -s inherit_errexit

call() { # METHOD PATH [curl's options]
  local reply
  reply=$(curl -sS --fail-with-body -X "$1" "${TAPEWIRE_URL:-http://127.0.0.1:8000}$2" "${@:3}" \
    ${TAPEWIRE_API_KEY:+-H "Authorization: Bearer $TAPEWIRE_API_KEY"}) || { echo "$reply" >&2; return 1; }
  echo "$reply"
}

C=/v1/contexts/$(call POST /v1/contexts -d '{}' | jq -r .id)
trap 'call DELETE "$C" > /dev/null' EXIT

# Each column of numbers becomes a tensor, named by its heading. -d would drop the file's line ends.
call PUT "$C/columns" -H 'Content-Type: text/csv' --data-binary "@$(dirname "$0")/assay.csv" > /dev/null
call PUT "$C/functions/residuals" -d '{"params": ["bottom", "top", "ec50", "hill"],
  "expr": "bottom + (top - bottom) / (1 + (ec50 / conc)^hill) - density"}' > /dev/null

fit=$(call POST "$C/functions/residuals/fit" -d '{"inputs": {"bottom": 0, "top": 1, "ec50": 1, "hill": 1},
  "wrt": ["bottom", "top", "ec50", "hill"], "lower": {"ec50": 0}}')
jq -r '(.solution | keys_unsorted[]) as $name | "\($name) = \(.solution[$name]) ± \(.std_errors[$name])"' <<< "$fit"
jq -r '.message, .warnings[]' <<< "$fit"

# The estimates and errors that R's nls gives.
nls='{"bottom": [-0.0078971748, 0.017199706], "top": [2.3772388693, 0.109516322],
      "ec50": [4.5149897979, 0.460889400], "hill": [0.9411068189, 0.050480378]}'
jq -e --argjson nls "$nls" '.converged and ([($nls | keys[]) as $name |
  .solution[$name] / $nls[$name][0], .std_errors[$name] / $nls[$name][1]] | all(. - 1 | fabs < 1e-4))' <<< "$fit" > /dev/null

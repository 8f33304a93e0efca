#!/usr/bin/env bash
# Runs the examples in other languages against a service of its own: all of them, or those named, as in `go r`.
# As root on Debian or Ubuntu it installs the toolchains that are missing. Elsewhere it names them.
set -euo pipefail
cd "$(dirname "$0")/.."
gson=${GSON_JAR:-/usr/share/java/gson.jar}
[ $# -gt 0 ] || set -- curl javascript typescript r go java

. scripts/debian_packages.sh
for language; do
  case $language in
    curl) needs curl curl --version; needs jq jq --version ;;
    javascript) needs nodejs node --version ;;
    typescript) needs npm npm --version ;;
    r) needs 'r-base-core r-cran-httr r-cran-jsonlite r-cran-lme4' Rscript -e 'find.package(c("httr", "jsonlite", "lme4"))' ;;
    go) needs golang-go go version ;;
    java) needs default-jdk-headless javac --version; needs libgoogle-gson-java test -f "$gson" ;;
    *) echo "There is no example for '$language'; see docs/languages.md." >&2; exit 2 ;;
  esac
done
install_missing

# With a key, so that each example has to send it.
export TAPEWIRE_API_KEY=examples-$RANDOM$RANDOM$RANDOM no_proxy=127.0.0.1${no_proxy:+,$no_proxy}
log=$(mktemp)
"${TAPEWIRE:-.venv/bin/tapewire}" serve --port 0 2> "$log" &
service=$!
trap 'kill $service 2> /dev/null || true; wait; rm "$log"' EXIT
waits=0
until TAPEWIRE_URL=$(grep -m 1 -oP 'serving on \K[^"]+' "$log"); do
  if ! kill -0 $service 2> /dev/null || ((++waits > 600)); then
    echo "The service did not start: $(cat "$log")" >&2
    exit 1
  fi
  sleep 0.1
done
export TAPEWIRE_URL

run() {
  case $1 in
    curl) examples/curl/fit.sh ;;
    javascript) node examples/javascript/fit.mjs ;;
    typescript) (cd examples/typescript && npm ci --no-audit --no-fund && npm start --silent) ;;
    r) Rscript examples/r/fit.R && Rscript examples/r/mixed.R ;;
    go) go run examples/go/fit.go ;;
    java) java -cp "$gson" examples/java/Fit.java ;;
  esac
}
failed=()
for language; do
  echo "== $language"
  run "$language" || failed+=("$language")
done
if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi

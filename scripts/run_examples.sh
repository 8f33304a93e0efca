#!/usr/bin/env bash
# Runs the examples in other languages against a service of its own: all of them, or those named, as in `go r`.
# `onnx` is the README's pretrained model, which is skipped where it cannot be downloaded.
# As root on Debian or Ubuntu it installs the toolchains that are missing. Elsewhere it names them.
set -euo pipefail
cd "$(dirname "$0")/.."
gson=${GSON_JAR:-/usr/share/java/gson.jar}
[ $# -gt 0 ] || set -- curl javascript typescript r go java onnx

. scripts/debian_packages.sh
for language; do
  case $language in
    curl) needs curl curl --version; needs jq jq --version ;;
    javascript) needs nodejs node --version ;;
    typescript) needs npm npm --version ;;
    r) needs 'r-base-core r-cran-httr r-cran-jsonlite r-cran-lme4' Rscript -e 'find.package(c("httr", "jsonlite", "lme4"))' ;;
    go) needs golang-go go version ;;
    java) needs default-jdk-headless javac --version; needs libgoogle-gson-java test -f "$gson" ;;
    onnx) ;;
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

# Its packages go into a folder of their own, as tests may be running from .venv.
pretrained() (
  packages=$(mktemp -d)
  trap 'rm -rf "$packages"' EXIT
  export PYTHONPATH=$packages
  .venv/bin/python -m uv --quiet pip install --python .venv/bin/python --target "$packages" \
    --constraint constraints.txt huggingface-hub tokenizers || exit
  if ! .venv/bin/python -c 'from huggingface_hub import hf_hub_download as get; get("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")'; then
    echo "Skipped: the model cannot be downloaded."
    exit
  fi
  # The loss must end below where it began.
  sed -n '/^```py$/,/^```$/{/^```/!p}' README.md | .venv/bin/python - |
    awk '{ print } NR == 1 { first = $1 } END { exit !(NR > 1 && $1 < first) }'
)

run() {
  case $1 in
    curl) examples/curl/fit.sh ;;
    javascript) node examples/javascript/fit.mjs ;;
    typescript) (cd examples/typescript && npm ci --no-audit --no-fund && npm start --silent) ;;
    r) Rscript examples/r/fit.R && Rscript examples/r/mixed.R ;;
    go) go run examples/go/fit.go ;;
    onnx) pretrained ;;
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

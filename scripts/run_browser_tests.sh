#!/usr/bin/env bash
# Tests the pages in headless Chromium, and runs the code that they write. Arguments go to pytest.
# As root on Debian it installs the programs that are missing. Elsewhere it names them.
set -euo pipefail
cd "$(dirname "$0")/.."

. scripts/debian_packages.sh
needs chromium command -v "${CHROMIUM:-chromium}"
needs curl curl --version
needs nodejs node --version
needs 'r-base-core r-cran-httr r-cran-jsonlite' Rscript -e 'library(httr); library(jsonlite)'
install_missing

"${PYTEST:-.venv/bin/pytest}" -q tests/browser "$@"

#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and gets a gradient from each outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps "git+file://$root"
for source in ./tapewire-*.whl "git+file://$root"; do
  env/bin/pip install --quiet --constraint "$root/constraints.txt" "$source"
  env/bin/tapewire --version
  env/bin/python - <<'PYTHON'
import tapewire.client as tw
from tapewire.app.page.files import FILE_NAMES, read_file
from tapewire.executor.compiler.policy import set_mode

set_mode("always")  # so that the native compiler's modules are needed too
with tw.connect_blocking() as ctx:
    assert ctx.value_and_grad(lambda x: x**3)(2.0) == (8, 12)
assert all(read_file(name).content for name in [*FILE_NAMES.values(), "main.js", "page.css", "icon.svg"])
PYTHON
  env/bin/pip uninstall --quiet --yes tapewire
done

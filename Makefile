PYTHON ?= python3
BIN := .venv/bin
FOLDERS := app client executor frontends gradients library solvers wire
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# pip compiles no editable package. Where Python may not either, every start of the service would.
COMPILE := $(BIN)/python -m compileall -q $(FOLDERS)

.PHONY: serve test slow lint lowest generate examples browser nginx bench scaling soak

serve: .venv/.serve
	$(BIN)/tapewire serve $(FLAGS)

test: .venv/.dev
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

# The rest of the tests, which would take `make test` past six minutes.
slow: .venv/.dev
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# mypy and import-linter cannot follow the package mapping in pyproject.toml, so they read it through links.
lint: .venv/.dev build/typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/typing $(BIN)/mypy --strict -p tapewire
	cd build/typing && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

# Some of the tests, on the lowest versions that pyproject.toml allows.
lowest: .venv/.dev
	scripts/check_lowest_versions.sh $(FLAGS)

# Rewrites the files that come from the op table and the routes. A test fails while they are stale.
generate: .venv/.dev
	$(BIN)/python scripts/generate.py

# The examples in other languages. The Python ones are part of `make test`.
examples: .venv/.serve
	scripts/run_examples.sh $(LANGUAGES)

# The pages at / and /docs, in headless Chromium.
browser: .venv/.browser
	scripts/run_browser_tests.sh $(FLAGS)

# The conformance files, through nginx.
nginx: .venv/.dev
	scripts/run_behind_nginx.sh $(FLAGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(FLAGS)

# What a cluster costs, and what a second worker gains.
scaling: .venv/.dev
	$(BIN)/python -m benchmarks.scaling $(FLAGS)
	$(BIN)/python -m benchmarks.data_parallel $(FLAGS)

soak: .venv/.dev
	$(BIN)/python scripts/fairness.py
	$(BIN)/python scripts/crowd.py
	$(BIN)/python scripts/peak_memory.py
	$(BIN)/python scripts/soak.py $(FLAGS)

build/typing:
	mkdir -p $@/tapewire
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder $@/tapewire/$$folder; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[examples,sample]'
	$(COMPILE)
	touch $@

.venv/.dev .venv/.browser .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[$*]'
	$(COMPILE)
	touch $@

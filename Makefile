# Needs only make and the Python in .python-version. Each target sets up .venv as far as it needs.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
LLAMA_SERVER ?= llama-server

BIN := .venv/bin
PY := $(BIN)/python
PIP := $(PY) -m pip --quiet --disable-pip-version-check
ORACLES := tests/github/oracles

.PHONY: demo test model lint format lock lint-workflows image-test real-model real-verify act-test log-tools app-frameworks

demo: .venv/.runtime
	@$(BIN)/stillsane demo

test: .venv/.dev $(if $(shell command -v npm),$(ORACLES)/node_modules)
	$(PY) -m pytest -n auto $(ARGS)

# The tests of the default embedder skip without it.
model: .venv/.runtime
	$(PY) -m stillsane.embedding

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Needs uv. Keeps the present versions, unless ARGS=--upgrade.
LOCK := uv pip compile pyproject.toml --quiet --universal --python-version $(PYTHON_VERSION) --generate-hashes \
	--custom-compile-command "make lock" $(ARGS)
lock:
	$(LOCK) --output-file requirements.txt
	$(LOCK) --extra dev --constraint requirements.txt --no-annotate --output-file requirements-dev.txt

lint-workflows: .venv/.dev
	$(PY) -m pytest tests/github/test_workflows.py

# Needs Docker, or buildah with BASE naming a local base image.
image-test: .venv/.dev
	$(PY) -m tests.manual.image $(if $(BASE),--buildah-base $(BASE))

# Needs llama.cpp's server and two GGUF files.
real-model: .venv/.dev
	$(PY) -m tests.manual.real_model --before $(MODEL_BEFORE) --after $(MODEL_AFTER) --server $(LLAMA_SERVER)

# Needs llama.cpp's programs, and SmolLM2-135M-Instruct as a 16-bit GGUF file.
real-verify: .venv/.dev
	$(PY) -m benchmarks.model_changes --model $(MODEL) --server $(LLAMA_SERVER)

# Needs act, node, and root for a network namespace.
act-test: .venv/.dev
	$(PY) -m tests.manual.act

# Installs real tracing tools, in an environment of their own.
log-tools: .venv/.dev
	$(PYTHON) -m venv .venv/log-tools
	.venv/log-tools/bin/pip --quiet --disable-pip-version-check install --requirement tests/manual/log_tools/requirements.txt
	$(PY) -m tests.manual.log_tools .venv/log-tools/bin/python

# Installs Gradio and the AI SDK, apart from the other tests' dependencies. Needs node.
app-frameworks: .venv/.dev
	$(PYTHON) -m venv .venv/app-frameworks
	.venv/app-frameworks/bin/pip --quiet --disable-pip-version-check install --requirement tests/manual/app_frameworks/requirements.txt
	npm install --prefix tests/manual/app_frameworks --no-package-lock --no-audit --no-fund --ignore-scripts
	$(PY) -m tests.manual.app_frameworks .venv/app-frameworks/bin/python

.venv/.runtime: requirements.txt pyproject.toml .python-version
	@command -v $(PYTHON) >/dev/null || { echo "Python $(PYTHON_VERSION) is needed. Install it, or name it: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv
	$(PIP) install --no-deps --require-hashes --requirement requirements.txt
	$(PIP) install --no-deps --editable .
	@touch $@

.venv/.dev: requirements-dev.txt .venv/.runtime
	$(PIP) install --no-deps --require-hashes --requirement requirements-dev.txt
	@touch $@

# GitHub's own client and API description, which check our fakes. Those tests skip without npm.
$(ORACLES)/node_modules: $(ORACLES)/package.json
	npm install --prefix $(ORACLES) --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@

# PYTHON only installs uv, where there is none. uv finds or downloads the Python of .python-version.
PYTHON ?= python3
UV := $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),.uv/bin/uv)
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
	--constraints requirements.lock --editable

# Trust the operating system's certificates, as a proxy that inspects TLS requires.
export UV_SYSTEM_CERTS ?= true

.PHONY: demo test test-nnunet lint bench docs lock bytecode

demo: bytecode
	$(BIN)/prognode demo

test: .venv/.dev bytecode .viewer/dist/index.html
	$(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

# Installs PyTorch, several gigabytes.
test-nnunet: .venv/.dev | $(UV)
	$(INSTALL) '.[nnunet]'
	$(BIN)/pytest tests/nnunet

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench bytecode
	$(BIN)/python -m benchmarks

# Rewrites config.toml and the generated reference pages.
docs: .venv/.product
	$(BIN)/python -m docs.generate

# The nnunet extra is left out, so that its constraints hold no other library back.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --upgrade --python-platform linux \
		--extra dev --extra dask --extra bench --python-version $$(cat .python-version) \
		--no-header --no-annotate --output-file requirements.lock

# Where Python may not write bytecode, each worker would compile the sources again.
bytecode: .venv/.product
	@$(BIN)/python -m compileall -q node pipelines models

# Runs from / because pyenv would obey .python-version, whose Python may not be installed yet.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

.venv/.python: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	touch $@

.venv/.product: pyproject.toml requirements.lock .venv/.python | $(UV)
	$(INSTALL) .
	touch $@

.venv/.dev: .venv/.product | $(UV)
	$(INSTALL) '.[dev,dask]'
	touch $@

.venv/.bench: .venv/.dev | $(UV)
	$(INSTALL) '.[bench]'
	touch $@

# The OHIF release that is deployed, without its own config, which points at a public server.
.viewer/dist/index.html: deploy/viewer/Dockerfile
ifneq ($(shell command -v npm),)
	rm -rf .viewer/dist && mkdir -p .viewer
	cd .viewer && tar -xzf "$$(npm pack --silent $$(grep -o '@ohif/app@[0-9.]*' ../$<))" \
		--touch --strip-components=1 --exclude='*.map' --exclude='app-config.js*' package/dist
	rm .viewer/ohif-app-*.tgz
else
	@echo "npm is not installed, so the viewer test will be skipped."
endif

VENV ?= .venv
BIN := $(VENV)/bin
# uv from the PATH, or else a private copy. It selects the Python in .python-version, and downloads it if necessary.
PRIVATE_UV := .venv-uv/bin/uv
UV := $(or $(shell command -v uv),$(PRIVATE_UV))
INSTALL = $(UV) pip install --quiet --python $(VENV) --constraint requirements.lock

.PHONY: demo test lock

demo: $(VENV)/cpu-installed
	$(BIN)/mslg reid --sample --annotate

test: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

# Pins the latest releases that pyproject.toml allows, for every platform and Python.
# Unlike uv.lock, this format records no index URL, so it also works with a mirror.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --extra dev --group trackeval --universal --python-version 3.12 --upgrade \
		--quiet --no-annotate --custom-compile-command "make lock" --output-file requirements.lock

$(PRIVATE_UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

# --seed adds pip, which the error messages' remedies use.
$(VENV)/created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed $(VENV)
	touch $@

$(VENV)/cpu-installed: $(VENV)/created pyproject.toml requirements.lock | $(UV)
	$(INSTALL) --editable ".[cpu]"
	touch $@

$(VENV)/dev-installed: $(VENV)/created pyproject.toml requirements.lock | $(UV)
	$(INSTALL) --editable ".[dev]" --group trackeval
	touch $@

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
C_SOURCES := $(wildcard native/*.[ch] native/build.py perf/*.[ch] perf/*/*.[ch])

.PHONY: run test bench lint build clean

run: build
	@exec $(BIN)/leveret-server

test: $(VENV)/test.stamp build
	$(BIN)/pytest -n 3 $(ARGS)

bench: build
	$(BIN)/leveret-perf compare $(if $(RABBITMQ),--rabbitmq $(RABBITMQ)) $(ARGS)

lint: $(VENV)/lint.stamp build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

build: $(VENV)/build.stamp

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/build.stamp: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@ $(VENV)/build.stamp

clean:
	rm -rf $(VENV) build dist *.egg-info
	find broker perf -name '*.so' -delete

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
C_SOURCES := $(shell find native perf/native -name '*.[ch]' -o -name build.py)
STUBS := broker/native/_c.pyi
STRICT_CFLAGS := -std=c11 -O2 -D_GNU_SOURCE -Wall -Wextra -Wconversion -Wshadow -Werror

# Those that start few nodes, and still reach every kind of process, TLS, HTTP and the commands.
QUICK_TESTS := tests/amqp tests/front tests/ipc tests/native tests/queues tests/routing tests/worker \
	tests/config tests/protocols tests/node tests/store/test_protocol.py \
	tests/features/test_queues.py tests/features/test_restart.py tests/access/test_logins.py \
	tests/management/test_objects.py tests/cli/test_lifecycle.py tests/cluster/test_three_nodes.py

.PHONY: run test test-quick test-long conformance bench lint build clean

run: build
	@exec $(BIN)/leveret-server

test: $(VENV)/test.stamp build
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

test-quick: $(VENV)/test.stamp build
	$(BIN)/pytest -n 3 --dist loadgroup $(QUICK_TESTS) $(ARGS)

test-long: $(VENV)/test.stamp build
	$(BIN)/pytest -m long $(ARGS)

conformance: $(VENV)/test.stamp build
	$(BIN)/python -m tests.run_conformance $(CASES) $(ARGS)

bench: build
	$(BIN)/leveret-perf compare $(if $(RABBITMQ),--rabbitmq $(RABBITMQ)) $(ARGS)

lint: $(VENV)/lint.stamp build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	for source in $(filter %.c,$(C_SOURCES)); do $(CC) $(STRICT_CFLAGS) -iquote native -c $$source -o /dev/null || exit; done

build: $(VENV)/build.stamp $(STUBS)

$(STUBS): $(VENV)/build.stamp native/stubs.py
	$(BIN)/python native/stubs.py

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
	find broker perf \( -name '*.so' -o -name '*.pyi' \) -delete

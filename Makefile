# Ray has no build for a later Python yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-fast lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/ticrl demo

test: install
	$(BIN)/ticrl cache fetch facebook/dinov2-small
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-fast: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# aucurriculum needs an older Python and older libraries than TiCRL does.
PEER_PYTHON ?= python3.12
.venv/aucurriculum: | .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(PEER_PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet aucurriculum

bench: install .venv/aucurriculum
	$(BIN)/ticrl cache fetch timm/resnet50.a1_in1k timm/resnet18.a1_in1k
	$(BIN)/python -m benchmarks $(BENCH)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# uv finds or downloads the interpreter that .python-version names. If uv is not on PATH, it gets a small environment.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)

.PHONY: demo test test-allennlp bench docs

demo: $(VENV)/.with-plot
	@$(BIN)/python docs/examples/demo.py $(if $(DATA),"$(DATA)") $(if $(TEXT),--text "$(TEXT)") \
		$(if $(LABEL),--label "$(LABEL)") $(if $(ENCODING),--encoding "$(ENCODING)") $(if $(MODEL),--model "$(MODEL)")

test: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 $(ARGS)

# allennlp-light holds transformers at the oldest version that skctx supports, so it gets its own environment.
# That version's DeBERTa cannot be imported under torch 2.16, which removed torch.jit.script. `make test` covers it.
test-allennlp:
	$(MAKE) VENV=$(VENV)-allennlp $(VENV)-allennlp/.with-dev,allennlp
	$(VENV)-allennlp/bin/python -c "import allennlp_light"
	$(VENV)-allennlp/bin/pytest -q -n 2 -m "not hub" tests/test_allennlp.py tests/engine tests/models \
		tests/text/test_windows.py tests/finetune/test_parity.py \
		tests/features/test_token.py tests/features/test_span.py tests/finetune/test_reader.py \
		tests/finetune/test_seq2seq.py tests/inspection/test_words.py tests/stored -k "not deberta" $(ARGS)

docs: $(VENV)/.with-docs
	$(BIN)/sphinx-build -q -W docs build/docs
	@echo Open build/docs/index.html

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv-uv/bin/uv:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

$(VENV)/.created: .python-version | $(UV)
	$(UV) venv --quiet --clear $(VENV)
	@touch $@

$(VENV)/.with-%: $(VENV)/.created pyproject.toml
	@echo "Installing skctx[$*] into $(VENV)"
	$(UV) pip install --quiet --compile-bytecode --python $(VENV) --editable ".[$*]"
	@touch $@

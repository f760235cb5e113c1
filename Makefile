PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: FORCE setup quick test test-all test-oldest test-newest test-frameworks lint sweep demo demo-lora demo-qlora demo-loop demo-chat demo-grpo benchmark benchmark-big benchmark-million benchmark-loading benchmark-saves

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	@# With no GPU, take PyTorch's CPU build, which is gigabytes smaller, if pip has a source for it.
	nvidia-smi -L >/dev/null 2>&1 || $(BIN)/pip install --quiet torch==2.13.0+cpu || true
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

# Further environments, each from its file in tests/environments.
.venvs/%/.ready: tests/environments/%.txt pyproject.toml | $(READY)
	$(call build,$<)
	touch $@

.venvs/newest/.ready: FORCE

# The recipe of docs/frameworks.md. pip reports that LLaMA-Factory's pins are broken, and installs all the same.
.venvs/llamafactory/.ready: tests/environments/llamafactory-stock.txt pyproject.toml | $(READY)
	$(call build,$< pip)
	$(@D)/bin/pip install --quiet --editable . transformers==5.16.1 accelerate==1.13.0 peft==0.20.0
	touch $@

define build
$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --requirement $(1)
endef

QUICK = tests/unit $(addprefix tests/ranks/test_,gradients.py matmul_gradients.py fronts.py releases.py)

quick: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(QUICK)

test-oldest test-newest: test-%: .venvs/%/.ready
	.venvs/$*/bin/pytest --numprocesses 2 --dist loadfile $(QUICK)

test-frameworks: $(foreach name,axolotl swift llamafactory llamafactory-stock,.venvs/$(name)/.ready)
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/frameworks

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not downloads and not full"

test-all: $(READY) test-newest
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sweep: $(READY)
	$(BIN)/python tests/support/sweep.py

# Two GPUs if there are two; otherwise two CPU ranks.
TWO_GPUS = $(shell $(BIN)/python -c 'import torch; print("yes" * (torch.cuda.device_count() >= 2))')
DEVICES = $(if $(TWO_GPUS),,CUDA_VISIBLE_DEVICES= DS_ACCELERATOR=cpu)
LAUNCH = $(DEVICES) $(BIN)/accelerate launch --use_deepspeed --num_processes 2 --num_machines 1 --mixed_precision no \
	--dynamo_backend no

demo: $(READY)
	$(LAUNCH) examples/finetune.py --autotp_size 2 --model HuggingFaceTB/SmolLM2-135M-Instruct --output_dir out/demo \
		--length 128 --held_out_rows 16 --per_device_train_batch_size 4 --max_steps 16 --learning_rate 1e-4 \
		--logging_steps 4 --eval_strategy steps --eval_steps 8 --save_strategy no --disable_tqdm true
	$(BIN)/python examples/generate.py out/demo

demo-lora: $(READY)
	$(LAUNCH) examples/lora.py --autotp_size 2 --output_dir out/lora --num_train_epochs 2 --learning_rate 1e-3 \
		--logging_steps 10 --save_strategy no --disable_tqdm true
	$(BIN)/hf-autotp export --merge out/lora out/merged --dtype float32
	$(BIN)/python examples/chat.py out/merged

demo-qlora: $(READY)
	$(LAUNCH) examples/lora.py --autotp_size 2 --model HuggingFaceTB/SmolLM2-135M-Instruct --load_in_4bit \
		--output_dir out/qlora --num_train_epochs 1 --learning_rate 1e-3 --logging_steps 5 --save_strategy no \
		--disable_tqdm true
	$(BIN)/hf-autotp export --merge out/qlora out/qlora-merged
	$(BIN)/python examples/chat.py out/qlora-merged

CHAT_FLAGS = --autotp_size 2 --bf16 false --activation_checkpointing false --num_train_epochs 1 --logging_steps 5 \
	--save_strategy no --disable_tqdm true

demo-chat: $(READY)
	$(BIN)/python examples/python_docs.py out/chat
	$(LAUNCH) examples/sft.py --data out/chat/chats.jsonl --output_dir out/chat/sft --learning_rate 1e-3 $(CHAT_FLAGS)
	$(LAUNCH) examples/dpo.py --data out/chat/preferences.jsonl --adapter out/chat/sft --output_dir out/chat/dpo \
		--learning_rate 2e-4 $(CHAT_FLAGS)
	$(BIN)/hf-autotp export --merge out/chat/dpo out/chat/merged --dtype float32
	$(BIN)/python examples/chat.py out/chat/merged

demo-grpo: $(READY)
	$(LAUNCH) examples/grpo.py --autotp_size 2 --output_dir out/grpo --max_completion_length 4 --max_steps 16 \
		--per_device_train_batch_size 32 --per_device_eval_batch_size 32 --num_generations_eval 4 --learning_rate 1e-5 \
		--bf16 false --activation_checkpointing false --logging_steps 4 --save_strategy no --disable_tqdm true

demo-loop: $(READY)
	$(DEVICES) $(BIN)/torchrun --nproc_per_node 2 examples/own_loop.py

benchmark: $(READY)
	$(BIN)/pip install --quiet --editable '.[liger]'
	$(BIN)/python benchmarks/compare.py

benchmark-big: $(READY)
	$(BIN)/python benchmarks/big_models.py

benchmark-million: $(READY)
	$(BIN)/python benchmarks/million.py

benchmark-loading: $(READY)
	$(BIN)/python benchmarks/load_memory.py

benchmark-saves: $(READY)
	$(BIN)/python benchmarks/save_pause.py

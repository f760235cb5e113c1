# python examples/python_docs.py out/chat
# axolotl train examples/frameworks/axolotl.yaml --launcher torchrun -- --nproc_per_node 2
plugins:
  - hf_autotp.integrations.axolotl.AutoTPPlugin
tensor_parallel_size: 2

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true

datasets:
  - path: out/chat/chats.jsonl
    ds_type: json
    type: chat_template
sequence_len: 128
val_set_size: 0.1
output_dir: out/axolotl

micro_batch_size: 4
gradient_accumulation_steps: 2
num_epochs: 1
seed: 42
learning_rate: 1.0e-3
attn_implementation: sdpa
gradient_checkpointing: true
bf16: auto
fp16: false
logging_steps: 5

# python examples/python_docs.py out/chat
# NPROC_PER_NODE=2 swift sft examples/frameworks/swift.yaml
external_plugins: examples/frameworks/autotp_plugin.py
deepspeed_autotp_size: 2

model: HuggingFaceTB/SmolLM2-135M-Instruct
use_hf: true
check_model: false
model_type: llama
template: chatml
tuner_type: lora

dataset: out/chat/chats.jsonl
max_length: 128
split_dataset_ratio: 0.1
output_dir: out/swift
add_version: false

per_device_train_batch_size: 4
gradient_accumulation_steps: 2
num_train_epochs: 1
learning_rate: 1.0e-3
logging_steps: 5
report_to: none

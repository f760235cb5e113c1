# python examples/python_docs.py out/chat
# torchrun --nproc_per_node 2 -m hf_autotp.integrations.llamafactory examples/frameworks/llamafactory.yaml
autotp_size: 2

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_target: all

dataset_dir: examples/frameworks
dataset: python_docs
template: chatml
cutoff_len: 128
val_size: 0.1
output_dir: out/llamafactory

per_device_train_batch_size: 4
gradient_accumulation_steps: 2
num_train_epochs: 1
learning_rate: 1.0e-3
warmup_ratio: 0.1
bf16: true
eval_strategy: epoch
logging_steps: 5
report_to: none

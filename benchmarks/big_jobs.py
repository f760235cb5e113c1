"""The jobs whose GPU memory users have published."""

from dataclasses import dataclass

LENGTH = 512  # tokens in a row, and in an encoder-decoder's labels


@dataclass(frozen=True)
class Job:
    model: str
    training: str  # "full", "full, optimizer offload", "LoRA" or "QLoRA"
    gpus: int
    published_gb: float | None
    room_gb: float  # to set aside for it on the GPU, which several jobs share
    tp_size: int = 1  # 1 runs under ZeRO-3, beside the stock stack. More runs under ZeRO-1.

    @property
    def is_as_published(self) -> bool:
        return self.published_gb is not None and self.tp_size == 1


OFFLOAD = "full, optimizer offload"
JOBS = [
    Job("Flan-T5-xxl", OFFLOAD, 8, 33, 14),
    Job("Flan-T5-xxl", "full", 8, 48, 38),
    Job("Flan-T5-xxl", "full", 16, None, 24),
    Job("Pythia-1b", "full", 3, 11.5, 11),
    Job("Pythia-1b", OFFLOAD, 3, 5, 6),
    Job("Pythia-2.8b", OFFLOAD, 3, 10.5, 8),
    Job("Pythia-2.8b", "LoRA", 3, 4.5, 5),
    Job("Pythia-6.9b", "LoRA", 3, 8.5, 9),
    Job("Pythia-12b", "LoRA", 3, 12.5, 14),
    Job("GPT-NeoX-20b", "LoRA", 3, 18.5, 19),
    Job("GPT-NeoX-20b", "LoRA", 8, 10.5, 10),
    Job("Falcon-40B", "LoRA", 8, 22, 21),
    Job("Llama-2-70B", "LoRA", 8, 28, 26),
    Job("Llama-2-70B", "LoRA", 8, 28, 22, tp_size=8),
    Job("GPT-NeoX-20b", "QLoRA", 8, 15.5, 6, tp_size=8),
    Job("Falcon-40B", "QLoRA", 8, 45, 10, tp_size=8),
    Job("Llama-2-70B", "QLoRA", 8, 46, 12, tp_size=8),
]

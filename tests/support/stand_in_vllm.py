"""A stand-in for vLLM, which needs CUDA: a server on loopback, and the parts of its package that TRL's client calls.

The server keeps the weights that it is sent, and scores scripted completions with them. Tensors go over HTTP, where
vLLM has NCCL. All of TRL's code is real.
"""

import json
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace
from unittest.mock import patch

import requests
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load, save
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer, grpo_trainer
from trl_jobs import scripted_completion


class Server(HTTPServer):
    def __init__(self, model, complete=scripted_completion, **model_config):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.complete = transformers.AutoModelForCausalLM.from_pretrained(model), complete
        self.syncs, self.prompts = [], []  # the tensors of each update; all prompts so far
        usual = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False, "quantization": None}
        self.config = {
            "model_config": usual | model_config,
            "weight_transfer_config": {"backend": "nccl"},
            "lora_config": {"max_lora_rank": 64, "max_loras": 4},  # so TRL would send an adapter's shards
            "parallel_config": {"data_parallel_size": 1},
        }
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        match path:
            case "/v1/models":
                return {"data": [{"id": "policy"}]}
            case "/server_info":
                return {"vllm_config": self.config}
            case "/get_world_size":
                return {"world_size": 1}
            case "/start_weight_update":
                self.syncs.append([])
            case "/tensor":
                self.syncs[-1] += load(body).items()
            case "/finish_weight_update":
                self.model.load_state_dict(dict(self.syncs[-1]), strict=False)
            case "/v1/completions":
                request = json.loads(body)
                self.prompts += request["prompt"]
                prompts = [prompt for prompt in request["prompt"] for _ in range(request["n"])]
                return {"choices": [self._choice(prompt, place, request) for place, prompt in enumerate(prompts)]}
        return {}

    @torch.no_grad()
    def _choice(self, prompt, place, request):
        ids = self.complete(prompt, place % request["n"], len(self.syncs))
        logits = self.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / request["temperature"]
        # A real server's kernels round in another way.
        scores = [
            float(row[token]) + (token % 5 - 2) / 20 for row, token in zip(logits.log_softmax(-1), ids, strict=True)
        ]
        tokens = [f"token_id:{token}" for token in ids]
        logprobs = {"tokens": tokens, "token_logprobs": scores, "top_logprobs": [None] * len(ids)}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = json.dumps(self.server.answer(self.path.partition("?")[0], body)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def _send(url, tensors):
    for name, tensor in tensors:
        requests.post(f"{url}/tensor", save({name: tensor.contiguous()}), timeout=60).raise_for_status()


class _TransferEngine:
    """As vLLM's from 0.33 on: rank 0 sends, and the others only run through the weights."""

    model_update_group = None

    def __init__(self, info, client, source):
        self.rank, self.url, self.weights = info.rank, client, source

    def send_weights(self):
        if self.rank > 0:
            list(self.weights())
            return
        requests.post(f"{self.url}/start_weight_update", timeout=60)
        _send(self.url, self.weights())
        requests.post(f"{self.url}/finish_weight_update", timeout=60)


@contextmanager
def installed(version, url):
    """Has TRL find that release of vLLM."""

    def is_vllm_available(min_version="0"):
        return Version(version) >= Version(min_version)

    check = vllm_client.VLLMClient._check_weight_transfer
    in_client = {
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "open_trainer_endpoint": lambda info: None,
        "packed_nccl_broadcast_producer": lambda iterator, **_: _send(url, iterator),
    }
    in_generation = {
        "NCCLTrainerWeightTransferEngine": SimpleNamespace(trainer_init=_TransferEngine),
        "NCCLTrainerInitInfo": SimpleNamespace,
        "HTTPVLLMWeightSyncClient": lambda base_url, timeout: base_url,
        "_TrainerWeightSource": lambda weights, preserved: weights,
    }
    everywhere = {"is_vllm_available": is_vllm_available, "get_ip": lambda: "127.0.0.1"}
    with ExitStack() as stack:
        own = {vllm_client: in_client, vllm_generation: in_generation, grpo_trainer: {}, distillation_trainer: {}}
        for module, names in own.items():
            stack.enter_context(patch.multiple(module, create=True, **everywhere, **names))
        stack.enter_context(patch.object(vllm_client.VLLMClient, check.__name__, lambda self, _: check(self, "cuda")))
        yield

"""Pushes, against a Hub that the test runs on loopback."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from background_saves import MODES, in_mode, slowly
from cases import make_trainer, train
from huggingface_hub import HfApi
from interrupted import EVALUATES, JOB, assert_identical, changed, checkpoints, resume
from processes import Ranks
from safetensors.torch import load


class Hub(BaseHTTPRequestHandler):
    """It has each file sent inside its commit, as the Hub does with small ones."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address = f"http://127.0.0.1:{self.server.server_port}/tester/model"
        answer = {"url": address, "commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40}
        if "/preupload/" in self.path:
            time.sleep(0.5)  # training goes on meanwhile
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif "/commit/" in self.path:
            files = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
            self.server.commits.append({file["path"]: base64.b64decode(file["content"]) for file in files})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def hub_address():
    return HfApi().endpoint


@pytest.fixture(scope="module")
def connected():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": "a-token-for-the-mock",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        with Ranks(2, environment=lambda rank: environment, start_method="spawn") as ranks:
            assert ranks.run(hub_address) == [environment["HF_ENDPOINT"]] * 2  # before anything is pushed
            yield ranks, server
        server.shutdown()


@pytest.fixture
def hub(connected):
    ranks, server = connected
    server.commits = []
    return ranks, server.commits


def test_push_to_hub_sends_whole_weights(hub, tmp_path):
    ranks, commits = hub
    ranks.run(lambda: make_trainer(changed(JOB, hub_model_id="tester/model"), tmp_path, 2).push_to_hub())

    (files,) = commits
    assert files.keys() == {
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "training_args.bin",
    }
    torch.testing.assert_close(load(files["model.safetensors"]), dict(JOB.model().named_parameters()), rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_pushed_checkpoints_are_whole_and_outlive_rotation_until_they_are_sent(hub, mode, tmp_path):
    ranks, commits = hub
    pushing = {"push_to_hub": True, "hub_model_id": "tester/model", "hub_strategy": "all_checkpoints"}
    job = changed(in_mode(JOB, mode), **EVALUATES)
    unbroken = ranks.run(
        slowly, train, changed(job, **pushing, hub_always_push=True, save_total_limit=1), tmp_path / "out", 2
    )
    assert checkpoints(tmp_path / "out") == ["checkpoint-6"]

    for name, content in (file for files in commits for file in files.items()):
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    assert checkpoints(tmp_path / "clone") == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    state = json.loads((tmp_path / "clone/checkpoint-2/trainer_state.json").read_text())
    assert "eval_loss" in state["log_history"][-1]
    assert_identical(ranks.run(resume, job, tmp_path / "again", 2, tmp_path / "clone/checkpoint-2")[0], unbroken[0])

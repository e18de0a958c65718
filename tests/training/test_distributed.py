import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gcdm_fast.data import ImageLoader, open_test_set, open_validation_set
from gcdm_fast.inference import evaluate
from gcdm_fast.models import load_model
from tests.models.helpers import same_weights

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    root = Path(__file__).parents[2]
    subprocess.run(command, check=True, cwd=root, env=os.environ | loopback, timeout=300)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_two_gpus)])
def test_two_processes_train_one_model(data, tmp_path, device):
    torchrun("-m", "tests.training.two_processes", data, tmp_path, device)
    first, second = (torch.load(tmp_path / f"rank{r}.pt", weights_only=False) for r in range(2))
    assert same_weights(first["weights"], second["weights"])
    assert len(first["images"]) == len(second["images"]) == 8
    assert not torch.equal(first["images"], second["images"])
    assert first["refusal"] == second["refusal"]

    # Neither the 3 validation nor the 9 test images divide by two.
    best, last = (load_model(tmp_path / f"whole/{name}.safetensors") for name in ("best", "last"))
    validation = evaluate(last, ImageLoader(open_validation_set(data, last), last.preprocessing))
    test = evaluate(best, ImageLoader(open_test_set(data, best), best.preprocessing))
    for report in (first, second):
        assert vars(report["history"][-1].validation).items() <= vars(validation).items()
        assert vars(report["test"]).items() <= vars(test).items()
    if device == "cpu":
        resumed = load_model(tmp_path / "resumed/last.safetensors")
        assert same_weights(resumed.state_dict(), last.state_dict())

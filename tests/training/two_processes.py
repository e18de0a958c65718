"""What each process of test_distributed.py runs, given DATA, OUT and the kind of device."""

import os
import sys
from pathlib import Path

import torch

from gcdm_fast.training import Trainer
from tests.training.helpers import train_small

data, out, device = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
options = {"device": device, "batch_size": 16}
seen = {}
original_step = Trainer.step


def watched_step(trainer, images, labels, rate):
    loss = original_step(trainer, images, labels, rate)
    seen["weights"] = {k: p.detach().cpu().clone() for k, p in trainer.model.named_parameters()}
    seen["images"] = images.cpu()
    return loss


Trainer.step = watched_step
result = train_small(data, out / "whole", **options)
report = seen | {"test": result.test, "history": result.history}
while not train_small(data, out / "resumed", max_minutes=1e-9, **options).finished:
    pass
try:
    train_small(data, out / "whole", epochs=1, **options)
except ValueError as error:
    report["refusal"] = str(error)
torch.save(report, out / f"rank{os.environ['RANK']}.pt")

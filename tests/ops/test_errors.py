"""Each mistake gets an error that names the argument and what it got."""

import math

import pytest
import torch

import gcdm_fast as gf

LOGITS = torch.zeros(3, 2, 5)
TARGET = torch.tensor([0, 1])
EXIT = LOGITS[0]

MISTAKES = [
    (lambda: gf.fuse(LOGITS.long()), TypeError, "logits must be float32.*got torch.int64"),
    (lambda: gf.opinion(LOGITS.int()), TypeError, "logits must be float32.*got torch.int32"),
    (lambda: gf.fuse(LOGITS.numpy()), TypeError, "logits must be a tensor.*got ndarray"),
    (lambda: gf.fuse(EXIT), ValueError, r"\[exits, batch, classes\], got shape \[2, 5\]"),
    (lambda: gf.opinion(torch.tensor(1.0)), ValueError, "got a scalar"),
    (lambda: gf.fuse([]), ValueError, "at least one exit"),
    (lambda: gf.fuse(LOGITS[:0]), ValueError, "1 to 128 exits, got 0"),
    (lambda: gf.fuse([EXIT] * 129), ValueError, "1 to 128 exits, got 129"),
    (lambda: gf.decide(LOGITS[..., :0]), ValueError, "classes, got 0"),
    (lambda: gf.fuse(torch.zeros(1).expand(1, 1, 2**24 + 1)), ValueError, "classes, got 16777217"),
    (lambda: gf.fuse(torch.zeros(1).expand(1, 2**30 + 1, 1)), ValueError, "samples, got"),
    (lambda: gf.fuse([EXIT, EXIT[:1]]), ValueError, r"logits\[1\] has shape \[1, 5\]"),
    (lambda: gf.fuse([EXIT, EXIT.to("meta")]), ValueError, r"logits\[1\] is on meta"),
    (lambda: gf.fuse([EXIT, None]), TypeError, r"logits\[1\] must be a tensor, got NoneType"),
    (lambda: gf.fuse([LOGITS]), ValueError, r"logits\[0\] must be \[batch, classes\]"),
    (lambda: gf.fuse_step(None, LOGITS), ValueError, r"exit_logits must be \[batch, classes\]"),
    (lambda: gf.fuse_step(EXIT[:1], EXIT), ValueError, r"fused_evidence.*got \[1, 5\]"),
    (lambda: gf.fuse_step(gf.fuse(LOGITS), EXIT), TypeError, "fused_evidence.*got Fused"),
    (lambda: gf.decide_step(EXIT.to("meta"), EXIT), ValueError, "fused_evidence is on meta"),
    (lambda: gf.decide(LOGITS, "entropy"), ValueError, "score.*got 'entropy'"),
    (lambda: gf.fuse(LOGITS, backend="gpu"), ValueError, "backend must be one of.*got 'gpu'"),
    (lambda: gf.fuse(LOGITS.double(), backend="cpu"), RuntimeError, "'cpu' cannot.*float64"),
    (lambda: gf.fuse(LOGITS.to("meta"), backend="cpu"), RuntimeError, "'cpu' cannot.*on meta"),
    (lambda: gf.fuse(LOGITS, backend="cuda"), RuntimeError, "'cuda' cannot run: "),
    (lambda: gf.js_loss(LOGITS, (1, 0)), ValueError, "temperatures must be positive.*got 0"),
    (lambda: gf.js_loss(LOGITS, [math.nan]), ValueError, "temperatures.*got nan"),
    (lambda: gf.js_loss(LOGITS, ()), ValueError, "temperatures must hold 1 to 8 values, got 0"),
    (lambda: gf.js_loss(LOGITS, [1] * 9), ValueError, "temperatures.*got 9"),
    (lambda: gf.js_loss(LOGITS, ["hot"]), TypeError, "temperatures.*got 'hot'"),
    (lambda: gf.js_loss(LOGITS, reduction="max"), ValueError, "reduction.*got 'max'"),
    (lambda: gf.gcdm_loss(LOGITS, TARGET.float()), TypeError, "target.*got torch.float32"),
    (lambda: gf.gcdm_loss(LOGITS, [0, 1]), TypeError, "target must be a tensor, got list"),
    (lambda: gf.gcdm_loss(LOGITS, TARGET[:1]), ValueError, r"target.*\[2\], got \[1\]"),
    (lambda: gf.gcdm_loss(LOGITS, TARGET.to("meta")), ValueError, "target is on meta"),
    (lambda: gf.gcdm_loss(LOGITS, TARGET, -1), ValueError, "js_weight.*got -1"),
    (lambda: gf.evidential_loss(LOGITS, TARGET, "l1"), ValueError, "kind.*got 'l1'"),
    (lambda: gf.gcdm_loss(LOGITS, TARGET, exit_weights=[1]), ValueError, "exit_weights.*3, got 1"),
    (lambda: gf.GCDMLoss(exit_weights=[1, -1]), ValueError, "exit_weights.*not negative"),
    (lambda: gf.GCDMLoss(label_smoothing=2), ValueError, "label_smoothing.*got 2"),
    (lambda: gf.GCDMLoss(temprature=1), TypeError, "temprature"),
    (
        lambda: gf.GCDMLoss(exit_weights=torch.ones(3, requires_grad=True)),
        ValueError,
        'exit_weights gets no gradient.*reduction="none"',
    ),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_the_extension_refuses_what_the_checks_missed():
    with pytest.raises(ValueError, match="wrong shape or dtype"):
        torch.ops.gcdm_fast.fuse(EXIT, EXIT[:1], "cpu")

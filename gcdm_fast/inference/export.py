"""Writes a model as ONNX stages that need nothing of this package to run."""

import json
import shutil
import uuid
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from gcdm_fast.errors import InputError
from gcdm_fast.exits.choice import own_rule
from gcdm_fast.exits.policy import ExitPolicy, fingerprint, rule_fields, save_policy
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.exits.thresholds import never
from gcdm_fast.files import StrPath
from gcdm_fast.inference.copies import frozen_copy
from gcdm_fast.inference.staging import Staging
from gcdm_fast.models import MultiExitModel

OPSET = 18
_ANSWER = ["label", "confidence", "uncertainty"]


class _DecidingStage(nn.Module):
    """Takes a stage's features and what its rule carries. Gives the answer and the next inputs."""

    def __init__(
        self, stage: nn.Module, prologue: nn.Module | None, index: int, exits: int, rule: ExitRule
    ) -> None:
        """Only the first stage has a `prologue`."""
        super().__init__()
        self.stage, self.prologue, self.index, self.rule = stage, prologue, index, rule
        self.is_last = index == exits - 1

    # One tuple, so that all the inputs can be declared to share a batch size.
    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        features = (self.prologue(inputs[0]),) if self.prologue else inputs[:-1]
        prior = None if self.prologue else inputs[-1]
        features, logits = self.stage(features)
        evidence, decision = self.rule.step(self.index, prior, logits, backend="reference")
        return (*decision, *(() if self.is_last else (*features, evidence)))


def export_onnx(model: MultiExitModel, folder: StrPath, policy: ExitPolicy | None = None) -> None:
    """Make `folder`, with `stage_0.onnx` and on, `policy.json` and `model.json`.

    It appears whole or not at all, and must not hold anything yet.
    """
    if not find_spec("onnxscript"):
        raise InputError('exporting needs the onnx extra: pip install ".[onnx]"')
    folder = Path(folder)
    # A file system's own folder stands in every new mount.
    if folder.exists() and any(entry.name != "lost+found" for entry in folder.iterdir()):
        raise InputError(f"{folder} is not empty; choose another folder")
    staging = Staging.of(frozen_copy(model).to("cpu", torch.float32))
    if staging.obstacle:
        raise InputError(f"the model cannot be exported stage by stage, since {staging.obstacle}")
    if policy is None:
        policy = ExitPolicy(
            thresholds=tuple(never(model.num_exits)),
            model=fingerprint(model),
            **rule_fields(own_rule(model)),
        )
    policy.check_model(model)
    policy.check_image_size(model.config.image_size)

    target = folder.resolve()
    # Inside a folder that exists, which may be a mount: files cannot be renamed into one.
    existed = target.exists()
    draft = (target if existed else target.parent) / f".{uuid.uuid4().hex}.tmp"
    draft.mkdir(parents=True)
    try:
        images = torch.zeros(2, *model.input_shape, device="cpu")
        description = {
            "stages": _write_stages(staging, images, draft, policy.exit_rule),
            "input_shape": model.input_shape,
            "class_names": model.class_names,
            "preprocessing": model.preprocessing and asdict(model.preprocessing),
        }
        (draft / "model.json").write_text(json.dumps(description, indent=2) + "\n")
        save_policy(policy, draft / "policy.json")
        if existed:
            for file in draft.iterdir():
                file.rename(target / file.name)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_stages(staging: Staging, images: Tensor, folder: Path, rule: ExitRule) -> list[str]:
    inputs: tuple[Tensor, ...] = (images,)
    input_names, files = ["images"], []
    for index, stage in enumerate(staging.core.stages):
        first = (staging.prologue or nn.Identity()) if index == 0 else None
        module = _DecidingStage(stage, first, index, staging.core.num_exits, rule).eval()
        # Copies, since the exporter takes inputs that share memory for one.
        carried = tuple(output.clone() for output in module(inputs)[len(_ANSWER) :])
        carried_names = [f"carried_{index}_{number}" for number in range(len(carried))]
        files.append(f"stage_{index}.onnx")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                (inputs,),
                input_names=input_names,
                output_names=_ANSWER + carried_names,
                dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        # These hold stack traces, with the exporting user's paths.
        for node in program.model.graph:
            node.metadata_props.clear()
        program.save(folder / files[-1], external_data=False)
        inputs, input_names = carried, carried_names
    return files

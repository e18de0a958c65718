"""Memory for some samples, and the launches that take them through each stage."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.inference.runtimes.gpu.kernel import steps_kernel
from gcdm_fast.inference.runtimes.gpu.leaving import leave_kernel
from gcdm_fast.inference.runtimes.gpu.program import Program
from gcdm_fast.inference.runtimes.gpu.tiling import Form, Target, launches_of
from gcdm_fast.inference.runtimes.interface import Prediction
from gcdm_fast.ops.backends.triton.overlap import overlapping

_FEW_SLOTS, MOST_SLOTS = 128, 2048
_UNTIMED = nullcontext()

# By stage: each launch's form, and its table of tasks.
Launches = list[list[tuple[Form, Tensor]]]


def plan_launches(program: Program, size: int) -> Launches:
    device, multiprocessors = program.device, 1  # as in Triton's interpreter
    if device.type != "cpu":
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    target = Target(size, program.vector, multiprocessors)
    return [
        [
            (form, torch.from_numpy(tasks).to(device))
            for wave in waves
            for form, tasks in launches_of({index: program.steps[index] for index in wave}, target)
        ]
        for waves in program.stages
    ]


class Slots:
    """A sample keeps its slot to the end, so leaving moves nothing but a list of who is running."""

    def __init__(self, program: Program, size: int, launches: Launches) -> None:
        self.program, self.size, self.count = program, size, size
        self._launches = launches
        self._memory = program.tables.weights.new_zeros(size, program.sample_size)
        channels, height, width = program.input_shape
        stride = program.input.pixel_stride
        self._images = self._memory.as_strided(
            (size, channels, height, width),
            (program.sample_size, 1, width * stride, stride),
            program.input.offset,
        )
        # For each stage and one more: how many are running, and which. Rows stay aligned.
        lists = torch.arange(-1, size + 3 - size % 4, dtype=torch.int32, device=program.device)
        self.running = lists.repeat(len(program.stages) + 1, 1)
        self.running[0, 0] = size
        self._answers = self._memory.new_empty(3, size, dtype=torch.int64)

    def admit(self, images: Tensor) -> None:
        if images.shape[0] != self.count:
            self.count = images.shape[0]
            self.running[0, 0].fill_(self.count)
        (self._images if self.count == self.size else self._images[: self.count]).copy_(images)

    def logits(self) -> Tensor:
        """`[C, size, K]`, with no sample leaving."""
        shape = len(self._launches), self.size, self.program.classes
        logits = self._memory.new_empty(shape, dtype=torch.float32)
        for stage, exit_logits in enumerate(logits):
            exit_logits.copy_(self._compute(stage, self.running[0]))
        return logits

    def stages(
        self,
        thresholds: Sequence[float],
        rule: ExitRule,
        timer: AbstractContextManager[Any] = _UNTIMED,
    ) -> Iterator[None]:
        """Queue one stage at a time, with its decision, which `timer` is entered for."""
        fused = None
        for stage, threshold in enumerate([*thresholds, -torch.inf]):
            running, staying = self.running[stage : stage + 2]
            logits = self._compute(stage, running)
            with timer:
                # Of every slot: those that have left cost less than a list of rows would.
                fused, decision = rule.step(stage, fused, logits)
                answers = self._answers, self._answers.view(torch.float32)[2]
                leave_kernel[(1,)](
                    *(running, staying, *decision, *answers, threshold, stage, self.size),
                    _FEW_SLOTS if self.size <= _FEW_SLOTS else MOST_SLOTS,
                    **overlapping(self.program.device),
                )
            yield

    def answers(self) -> Prediction:
        """A copy of those so far."""
        label, exit_index, floats = self._answers.clone().unbind()
        confidence, uncertainty = floats.view(torch.float32).chunk(2)
        result = Prediction(label, confidence, uncertainty, exit_index)
        if self.count == self.size:
            return result
        return Prediction(*(field[: self.count] for field in result))

    def _compute(self, stage: int, running: Tensor) -> Tensor:
        program = self.program
        for form, tasks in self._launches[stage]:
            self.launch(form, tasks, running)
        return self._memory.narrow(1, program.logits[stage].offset, program.classes)

    def launch(self, form: Form, tasks: Tensor, running: Tensor) -> None:
        program, (*traits, tile) = self.program, form
        steps_kernel[(len(tasks),)](
            *(tasks, *program.tables),
            *(self._memory, program.sample_size // program.vector, running),
            *(program.vector, program.precision, *traits, tile.rows, tile.columns, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
            **overlapping(program.device),
        )

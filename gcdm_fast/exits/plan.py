"""At which precision each stage runs, and all that is needed to run it so again."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.graph.quantisation import Ranges, unpacked

Precision = Literal["float32", "float16", "bfloat16", "int8"]
RuntimeName = Literal["auto", "native", "onnxruntime", "openvino", "compiled", "torch"]


class StageChoice(NamedTuple):
    """What runs a stage, at which precision, and why."""

    runtime: str
    precision: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class PrecisionPlan:
    """Every runtime rounds in its own way, so a promise holds only for the measured ones.

    Attributes:
        precisions, runtimes: By stage. Without `runtimes`, the fastest are chosen.
        device: The type of device that it was measured on.
        weight_bits: Of int8 weights: 7 on a processor that cannot multiply 8 exactly.
        ranges: Of the features, for int8.
        probe_error: How far from float32's its logits were on a fixed image, as a share of them.
    """

    precisions: tuple[Precision, ...]
    runtimes: tuple[str, ...] | None = None
    device: str = "cpu"
    weight_bits: int = 8
    ranges: Ranges = field(default_factory=dict, hash=False, repr=False)
    probe_error: float | None = None

    def __post_init__(self) -> None:
        precisions = [fields.choice("precision", p, get_args(Precision)) for p in self.precisions]
        fields.assign(self, precisions=tuple(precisions))
        if self.runtimes is not None:
            known = get_args(RuntimeName)[1:]
            fields.assign(
                self, runtimes=tuple(fields.choice("runtime", r, known) for r in self.runtimes)
            )
            if len(self.runtimes) != len(precisions):
                raise InputError("there must be as many runtimes as precisions")
        if self.weight_bits not in (7, 8):
            raise InputError(f"weight_bits must be 7 or 8, got {self.weight_bits!r}")
        if self.probe_error is not None:
            fields.numbers("probe_error", [self.probe_error])
        for text in dict(self.ranges).values():
            unpacked(text)

    @classmethod
    def uniform(cls, precision: Precision, stages: int, device: str = "cpu") -> "PrecisionPlan":
        return cls(precisions=(precision,) * stages, device=device)

    @property
    def precision(self) -> str:
        """That of every stage, or "mixed"."""
        return self.precisions[0] if len(set(self.precisions)) == 1 else "mixed"

"""Collects each benchmark's figures beside their targets, for the closing tables."""

import platform
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import cpuinfo
import torch
from rich.table import Table
from rich.text import Text

import gcdm_fast
from benchmarks.timing import DEVICE


@dataclass(frozen=True)
class Score:
    table: str
    case: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""
    # The target for the geometric mean of the table's scores, if it has one.
    mean_at_least: float | None = None
    # What else the manual's tables may show.
    figures: dict[str, float | str] = field(default_factory=dict)

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f">= {self.at_least:g}{self.unit}"
        return "" if self.at_most is None else f"<= {self.at_most:g}{self.unit}"

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)


@dataclass
class Scoreboard:
    scores: list[Score] = field(default_factory=list)

    def by_table(self) -> dict[str, list[Score]]:
        tables = defaultdict(list)
        for score in self.scores:
            tables[score.table].append(score)
        for name, scores in tables.items():
            if (target := scores[0].mean_at_least) is not None:
                mean = statistics.geometric_mean(score.value for score in scores)
                scores.append(Score(name, "geometric mean", mean, at_least=target))
        return tables

    def tables(self) -> list[Table]:
        tables = []
        for name, scores in self.by_table().items():
            tables.append(Table("Case", "Result", "Target", "", "Details", title=name))
            for score in scores:
                verdict = "MISSED" if score.missed else "met" if score.target else ""
                others = [f"{name} {number(value)}" for name, value in score.figures.items()]
                detail = ", ".join(filter(None, [*others, score.detail]))
                cells = score.case, number(score.value) + score.unit, score.target, verdict, detail
                tables[-1].add_row(*map(Text, cells))
        return tables


@cache
def machine() -> dict[str, Any]:
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "instruction_set": gcdm_fast.backend_status()["cpu"].detail,
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if DEVICE.type == "cuda" else None,
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "onnxruntime": _version("onnxruntime"),
        "openvino": _version("openvino"),
        "python": platform.python_version(),
        "gcdm_fast": gcdm_fast.__version__,
    }


def _version(package: str) -> str | None:
    return metadata.version(package) if find_spec(package) else None


def number(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"

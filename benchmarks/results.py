"""Keeps the scores in `results/`: one file for each benchmark module and kind of machine."""

import json
import re
import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from benchmarks.scoreboard import Score, machine

FOLDER = Path(__file__).parent / "results"


def current_commit() -> str | None:
    if not shutil.which("git"):
        return None
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"],
        cwd=FOLDER.parent,
        capture_output=True,
        text=True,
    )
    return described.stdout.strip() or None


def keep(scores: list[Score], subject: str, folder: Path, commit: str | None) -> None:
    """They replace the earlier scores of the same cases. Several processes may call this."""
    facts = machine()
    kind = facts["gpu"] or f"{facts['instruction_set']} {facts['threads']} threads"
    path = folder / f"{subject}-{re.sub('[^a-z0-9]+', '-', kind.lower())}.json"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        earlier = json.loads(path.read_bytes())["scores"] if path.exists() else []
        new = [{k: v for k, v in asdict(s).items() if v not in (None, {})} for s in scores]
        cases = {(s["table"], s["case"]): s for s in earlier}
        cases |= {(s["table"], s["case"]): s | {"commit": commit} for s in new}
        # A score to a line, so that a diff shows what was measured again.
        lines = ",\n".join(json.dumps(score, ensure_ascii=False) for score in cases.values())
        heading = json.dumps(facts | {"commit": commit})[:-1]
        path.write_text(f'{heading}, "scores": [\n{lines}\n]}}\n', encoding="utf-8")


def read(name: str) -> list[Score]:
    stored = json.loads((FOLDER / f"{name}.json").read_bytes())["scores"]
    return [Score(**{k: v for k, v in score.items() if k != "commit"}) for score in stored]

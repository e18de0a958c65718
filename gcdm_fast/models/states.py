"""Finding a network's weights in a file that some training script saved."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.models.torch_files import read_torch_file

_AVERAGED = re.compile("(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)


def read_state(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file or in a dict of it, named by its keys joined with dots."""
    _require_safe_unpickling(path)
    try:
        content = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    # Unpickling reports a foreign or damaged file with many exception types.
    except Exception as error:
        raise InputError(
            f"{path} is not a checkpoint: it is cut off, in another format, "
            "or holds pickled code, which is never run"
        ) from error
    state = _tensors(content, "")
    for key, value in content.items() if isinstance(content, dict) else ():
        state |= _tensors(value, f"{key}.")
    if not state:
        raise InputError(f"{path} is not a checkpoint: it holds no model weights")
    return state


def part_with(state: Mapping[str, Tensor], names: Sequence[str], path: Path) -> dict[str, Tensor]:
    """The weights of the one network that has these names, whatever wrappers put before them.

    An averaged copy is taken only if there is no other. With no such network, it is empty.
    """
    ends = [key.removesuffix(names[0]) for key in state if f".{key}".endswith(f".{names[0]}")]
    prefixes = [prefix for prefix in ends if all(prefix + name in state for name in names)]
    prefixes = [prefix for prefix in prefixes if not _AVERAGED.search(prefix)] or prefixes
    if prefixes[1:]:
        first, second = (prefix.rstrip(".") for prefix in prefixes[:2])
        raise InputError(
            f"{path} holds several networks, such as {first!r} and {second!r}; "
            "save the state_dict() of the one that you mean"
        )
    if not prefixes:
        return {}
    inside = {k.removeprefix(prefixes[0]): v for k, v in state.items() if k.startswith(prefixes[0])}
    return {k: v for k, v in inside.items() if not _AVERAGED.search(k.partition(".")[0])}


def _tensors(content: Any, prefix: str) -> dict[str, Tensor]:
    items = content.items() if isinstance(content, dict) else ()
    return {f"{prefix}{k}".replace("_orig_mod.", ""): v for k, v in items if isinstance(v, Tensor)}


def _require_safe_unpickling(path: Path) -> None:
    """For a torch that was installed in spite of the package's requirements."""
    if torch.__version__ < "2.10":
        raise InputError(
            f"{path} is not opened, since a crafted file can run code in torch "
            f"{torch.__version__} (CVE-2026-24747); upgrade to torch 2.10 or later"
        )

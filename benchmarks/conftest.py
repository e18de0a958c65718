"""Fixtures for the benchmarks, and the tables of ratios that end a run."""

from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from rich.console import Console

from benchmarks import results
from benchmarks.scoreboard import Score, Scoreboard, machine
from benchmarks.timing import take_turns
from benchmarks.turn import Turn
from gcdm_fast.ops.backends.untried import allow_untried_kernels

_SCOREBOARD = pytest.StashKey[Scoreboard]()
_TURN = pytest.StashKey[Turn]()


def pytest_addoption(parser):
    group = parser.getgroup("gcdm_fast")
    group.addoption("--threads", type=int, help="torch's thread count")
    group.addoption("--scores", type=Path, default=results.FOLDER, help="the results' folder")
    group.addoption("--commit", help="to note in the results, where git cannot tell it")
    group.addoption("--shard", default="0/1", help="I/N: run every Nth benchmark, from the Ith")
    group.addoption("--lock", type=Path, help="processes that share this file are timed in turn")
    group.addoption("--patience", type=int, default=0, help="seconds to prepare before giving up")
    group.addoption("--checkpoint", type=Path, action="append", default=[], help="a trained model")
    group.addoption(
        "--peers", type=Path, help="keep the exported and quantised peers in this folder"
    )
    group.addoption(
        "--no-compile", action="store_true", help="leave torch.compile out of the CPU's model peers"
    )
    group.addoption("--root", type=Path, help="where the named data sets are kept")
    group.addoption("--test-data", help="the test images of every --checkpoint")
    group.addoption(
        "--images", type=int, default=256, help="images for the fusion overhead; the paper: 50000"
    )


def pytest_configure(config):
    allow_untried_kernels()
    config.stash[_SCOREBOARD] = Scoreboard()
    config.stash[_TURN] = Turn(config.getoption("--lock"), config.getoption("--patience"))
    # Its own table would show only how long each whole contest took.
    config.option.benchmark_quiet = True
    if threads := config.getoption("--threads"):
        torch.set_num_threads(threads)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("--shard").split("/"))
    items[:] = items[first::step]


def pytest_generate_tests(metafunc):
    if "checkpoint" in metafunc.fixturenames:
        paths = metafunc.config.getoption("--checkpoint")
        metafunc.parametrize("checkpoint", paths, ids=[path.name for path in paths], scope="module")


@pytest.fixture
def record(request, benchmark):
    """Takes the fields of a `Score`, for the closing tables and pytest-benchmark's JSON."""

    scores, option = [], request.config.getoption

    def add(*fields, **named_fields):
        scores.append(Score(*fields, **named_fields))
        benchmark.extra_info.setdefault("scores", []).append(asdict(scores[-1]))

    yield add
    request.config.stash[_SCOREBOARD].scores += scores
    # After each test, so that a run that is cut short keeps what it has.
    if scores:
        subject = request.path.stem.removeprefix("test_")
        commit = option("--commit") or results.current_commit()
        results.keep(scores, subject, option("--scores"), commit)


@pytest.fixture
def peer_folder(request, tmp_path):
    return request.config.getoption("--peers") or tmp_path


@pytest.fixture
def turn(request):
    """Call it before timing anything outside `measure`."""
    return request.config.stash[_TURN].take


@pytest.fixture
def measure(turn, benchmark):
    """Runs a test's one measurement under pytest-benchmark, and returns its result."""

    def run(function, *args, **kwargs):
        turn()
        return benchmark.pedantic(function, args, kwargs)

    return run


@pytest.fixture
def race(measure):
    """`take_turns` as the test's measurement."""
    return lambda rivals, **options: measure(take_turns, rivals, **options)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    scoreboard = config.stash[_SCOREBOARD]
    if not scoreboard.scores:
        return
    console = Console(width=150, color_system=None)
    with console.capture() as capture:
        console.print(*scoreboard.tables())
    terminalreporter.write(capture.get())
    terminalreporter.line(", ".join(f"{key}: {value}" for key, value in machine().items()))

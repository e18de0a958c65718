"""The steps of `accelerate`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from rich.console import Console
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.acceleration import networks
from gcdm_fast.acceleration.certification import Way
from gcdm_fast.acceleration.checks import check_range
from gcdm_fast.acceleration.conclusion import conclude
from gcdm_fast.acceleration.heads import Lessons, view_count
from gcdm_fast.acceleration.images import Batch, Dealer, Kept, Source
from gcdm_fast.acceleration.placement import Costs, agreement_of, best_exits, best_rule
from gcdm_fast.acceleration.request import Request
from gcdm_fast.acceleration.result import Accelerated
from gcdm_fast.acceleration.timing import seconds_by_exit
from gcdm_fast.data import ImageLoader, Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.exits.choice import own_rule
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.inference.calibration import RuleRequest, unseen_in
from gcdm_fast.inference.fitted import fitted_on, note_fitted
from gcdm_fast.inference.precision import SAMPLE_SIZE, lower_precisions
from gcdm_fast.inference.precision import Request as PrecisionRequest
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.models import MultiExitModel, count_macs

_FEWEST_IMAGES = 20
_TRIAL_EPOCHS, _EPOCHS, _MOST_TRIAL_ROWS, _MOST_ROWS = 3, 12, 40_000, 400_000
# More images at a time run no faster on a CPU, and only take longer to time.
_MOST_TIMED_MACS = 5 * 10**9


def accelerate(
    network: nn.Module,
    images: Iterable[Any],
    *,
    held_out: Iterable[Any] | None = None,
    max_accuracy_drop: float | None = None,
    min_agreement: float | None = None,
    budget: float | None = None,
    confidence: float = 0.95,
    rule: RuleRequest = "auto",
    precision: PrecisionRequest = "auto",
    batch_size: int | None = None,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    progress: bool = True,
    summarise: bool = True,
) -> Accelerated:
    """Give a copy of a trained classifier early exits and a lower precision, where they pay.

    Args:
        images: Batches as the network takes them, with or without labels. They are read once.
        held_out: Batches that the network was not trained on, to test the promise. Without them,
            some of `images` are set aside, and so those should be new to it.
        max_accuracy_drop: The top-1 that may be lost against the network, such as 0.01.
        min_agreement: The share of new images that must get the network's answer. It needs no
            labels. With no other request, it is 0.98.
        budget: The mean share of the network's MACs to spend. It promises no accuracy.
        confidence: That the promise holds.
        rule, precision: As for `calibrate`. Float32 remains if nothing else keeps the promise.
        batch_size: The one to be fast at. By default that of `images`.
        preprocessing, class_names: To store with the result, so that it can classify files.
        progress, summarise: Whether to show each on standard error: the first only in a terminal.
    """
    request = Request(
        max_accuracy_drop=max_accuracy_drop,
        min_agreement=min_agreement,
        budget=budget,
        confidence=confidence,
        rule=rule,
        precision=precision,
    )
    network = networks.float32_copy(network)
    if isinstance(network, MultiExitModel):
        preprocessing = preprocessing or network.preprocessing
        class_names = class_names or network.class_names
        if held_out is None:
            images = unseen_in(images, network)
        else:
            held_out = unseen_in(held_out, network)
    if isinstance(images, ImageLoader):
        preprocessing = preprocessing or images.preprocessing
    source = Source(images, "images")
    tested = source if held_out is None else Source(held_out, "held_out")
    if request.needs_labels and not tested.has_labels:
        raise InputError(
            "`max_accuracy_drop` needs labels on the held-out images; `min_agreement` needs none"
        )
    size = fields.integer("batch_size", batch_size or len(source.first), 1_000_000)
    with ExitStack() as stack, torch.no_grad(), _reporting(progress) as say:
        plain = networks.as_it_is(network, tuple(source.first.shape[1:]))
        check_range(plain, source.first, preprocessing)
        plain.preprocessing, plain.class_names = preprocessing, class_names
        job = _Job(network, plain, source, request, size, stack, say)
        ways = job.ways(sets_aside=held_out is None and budget is None)
        say("Testing the promise")
        result = conclude(ways, job.choosing, job.testing(tested), request, size, job.notes)
    if summarise:
        Console(stderr=True).out(str(result.summary), highlight=False)
    return result


class _Job:
    def __init__(
        self,
        network: nn.Module,
        plain: MultiExitModel,
        source: Source,
        request: Request,
        batch_size: int,
        stack: ExitStack,
        say: Callable[[str], None],
    ) -> None:
        self._network, self._source, self._request = network, source, request
        self._stack, self._say, self._shape = stack, say, tuple(source.first.shape[1:])
        self.notes: list[str] = []
        self.plain = plain
        # The answer of such a model is that of its own rule, which another would change.
        self._fixed_rule = None if self.plain.config.ends_in_own_answer else own_rule(self.plain)
        if self._fixed_rule and request.rule not in ("auto", self._fixed_rule.kind):
            raise InputError(
                f"the model's answer is {self._fixed_rule.kind}; `calibrate` takes another `rule`"
            )
        self._macs = count_macs(self.plain)[-1]
        self._own = Runtimes(self.plain)
        most = max(_MOST_TIMED_MACS // max(self._macs, 1), 2 * torch.get_num_threads())
        self._timed = min(batch_size, most, 64) if self._own.device.type == "cpu" else batch_size
        self.choosing = stack.enter_context(Kept())

    def ways(self, sets_aside: bool) -> list[Way]:
        """The network, and the network with exits, each at every precision to be tried."""
        testing = self._stack.enter_context(Kept()) if sets_aside else None
        self._dealer = Dealer(self.choosing, testing, fitted_on(self.plain))
        bases = [self._own]
        if (model := self._with_fitted_exits()) is not None:
            model.preprocessing, model.class_names = (
                self.plain.preprocessing,
                self.plain.class_names,
            )
            note_fitted(model, self._dealer.taught)
            bases.append(Runtimes(model))
        self._say("Trying lower precisions")
        sample = [self.choosing.spread(min(SAMPLE_SIZE, len(self.choosing)))]
        rivals = list(bases)
        if (precision := self._request.precision) != "float32":
            rivals += [one for base in bases for one in lower_precisions(base, sample, precision)]
        seconds = seconds_by_exit(rivals, self.choosing.spread(self._timed), ExitRule("alone"))
        macs = {base.model: np.divide(count_macs(base.model), self._macs) for base in bases}
        costs = seconds[len(bases) - 1] if self._request.budget is None else macs[bases[-1].model]
        chosen = self._fixed_rule or best_rule(self._logits(bases[-1]), costs, self._request)
        return [
            Way(rival, chosen if len(own) > 1 else ExitRule("alone"), own, macs[rival.model])
            for rival, own in zip(rivals, seconds, strict=True)
        ]

    def testing(self, held_out: Source) -> Iterable[Batch] | None:
        if held_out is self._source:
            return self._dealer.testing
        batches = held_out.read(self.plain.num_classes, self._shape)
        return (self._dealer.unseen(batch)[0] for batch in batches)

    def _with_fitted_exits(self) -> MultiExitModel | None:
        wide, obstacle = None, None
        if not isinstance(self._network, MultiExitModel):
            self._say("Finding places for exits")
            wide, obstacle = networks.with_every_exit(self._network, self._shape)
        if wide is None:
            self._read_images(None)
            self.notes += [f"The network has no exits, since {obstacle}."] * bool(obstacle)
            return None
        views = view_count(self._source.count, self._macs)
        with Lessons(wide, views, self._request.needs_labels) as lessons:
            self._read_images(lessons)
            places = range(wide.num_exits - 1)
            self._teach(wide, places, lessons, min(_TRIAL_EPOCHS * len(lessons), _MOST_TRIAL_ROWS))
            self._say("Timing the exits")
            if not (kept := self._best_of(wide)):
                self.notes.append("No exit saves more time than its head costs.")
                return None
            names: Any = wide.config
            model = networks.with_exits(self._network, [names.exits[i] for i in kept], self._shape)
            self._teach(model, kept, lessons, min(_EPOCHS * len(lessons), _MOST_ROWS))
        return model

    def _read_images(self, lessons: Lessons | None) -> None:
        batches, count = self._source.read(self.plain.num_classes, self._shape), 0
        for batch in self._dealer.deal(self._source, batches, fits=lessons is not None):
            assert lessons is not None
            lessons.add(batch)
            count += len(batch.labels)
            self._say(f"Reading the images: {count + len(self.choosing):,}")
        parts = [self.choosing, self._dealer.testing, lessons]
        if any(part is not None and len(part) < _FEWEST_IMAGES for part in parts):
            raise InputError(
                "`images` has too few different images to fit, choose and test on; "
                "give some hundreds, and better thousands"
            )

    def _teach(
        self, model: MultiExitModel, places: Sequence[int], lessons: Lessons, rows: int
    ) -> None:
        stages: Any = model.stages
        for number, (stage, place) in enumerate(zip(stages, places, strict=False), 1):
            self._say(f"Fitting head {number} of {len(places)}")
            lessons.teach(stage.head, place, rows)

    def _best_of(self, wide: MultiExitModel) -> list[int]:
        runtimes, alone = Runtimes(wide), ExitRule("alone")
        logits = self._logits(runtimes)
        if self._request.budget is None:
            totals, (plain,) = seconds_by_exit(
                [runtimes, self._own], self.choosing.spread(self._timed), alone
            )
        else:
            totals, plain = np.array(count_macs(wide), float), self._macs
        outcomes = agreement_of(alone, logits, logits[-1].argmax(-1))
        return best_exits(outcomes, Costs.parted(wide, list(totals), plain), self._request)

    def _logits(self, runtimes: Runtimes) -> Tensor:
        return torch.cat([runtimes.logits(batch.images).cpu() for batch in self.choosing], 1)


@contextmanager
def _reporting(shown: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that says what is being done."""
    console = Console(stderr=True)
    if not (shown and console.is_terminal):
        yield lambda _: None
        return
    with console.status("Starting") as status:
        yield status.update

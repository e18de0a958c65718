"""The epochs of a run: stepping, validating, saving and resuming."""

import math
import time
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from gcdm_fast.data.batches import TrainingBatches, derive_seed
from gcdm_fast.errors import InputError
from gcdm_fast.models import save_model
from gcdm_fast.training.cluster import Cluster
from gcdm_fast.training.display import Display
from gcdm_fast.training.frozen import FeatureBatches
from gcdm_fast.training.identity import RunIdentity
from gcdm_fast.training.run_folder import Epoch, Position, RunFolder, SavedRun
from gcdm_fast.training.scoring import Scorer
from gcdm_fast.training.trainer import Trainer

SECONDS_BETWEEN_SAVES = 60
_LARGEST_SAVING_SHARE = 0.02
# Reading a loss waits for the accelerator, which then idles until the next step is queued.
_ACCELERATOR_STEPS_PER_CHECK = 20


class TrainingDiverged(InputError):
    """The loss or a weight is no longer finite. Nothing of that state has been saved."""


@dataclass
class Loop:
    """Every process runs one. Only the leader touches the folder."""

    trainer: Trainer
    batches: TrainingBatches | FeatureBatches
    validate: Scorer
    folder: RunFolder
    identity: RunIdentity
    cluster: Cluster
    display: Display
    deadline: float

    def run(self, resumed: SavedRun | None) -> Position:
        """Train to the end or to the deadline."""
        self.position = Position()
        if resumed:
            self.position = resumed.position
            self.trainer.restore(resumed.tensors)
            resumed.tensors.clear()  # The caller would hold this second copy for the whole run.
        self._save_state()
        recipe = self.trainer.recipe
        self.display.begin(self.position.step, len(self.batches), recipe.epochs)
        if self.trainer.device.type == "cuda":
            torch.cuda.manual_seed(derive_seed(recipe.seed, self.position.step, self.cluster.rank))
        while len(self.position.history) < recipe.epochs and self._train_epoch():
            self._end_epoch()
        return self.position

    def _train_epoch(self) -> bool:
        """Return whether the epoch reached its end."""
        position, recipe, length = self.position, self.trainer.recipe, len(self.batches)
        steps_per_check = 1 if self.trainer.device.type == "cpu" else _ACCELERATOR_STEPS_PER_CHECK
        losses = []
        checked = stepped = time.perf_counter()
        for images, labels in self.batches.epoch(*divmod(position.step, length)):
            position.loading_seconds += time.perf_counter() - stepped
            # Dropout then draws the same after a resume, with no generator to save.
            seed = derive_seed(recipe.seed, position.step, self.cluster.rank)
            torch.default_generator.manual_seed(seed)
            losses.append(self.trainer.step(images, labels, self._rate(position.step)))
            position.step += 1
            self.trainer.update_average(position.step)
            is_last = position.step % length == 0
            if is_last or len(losses) == steps_per_check:
                must_save, must_stop = self._check(losses)
                losses.clear()
                position.seconds += time.perf_counter() - checked
                if (must_save or must_stop) and not is_last:
                    self._require_finite_weights()
                    self._save_state()
                    if must_stop:
                        return False
                checked = time.perf_counter()
            stepped = time.perf_counter()
        return True

    def _check(self, losses: list[Tensor]) -> tuple[bool, bool]:
        """Count these losses, and agree with the other processes whether to save, and to stop."""
        loss, now = torch.stack(losses).sum().item() / self.cluster.size, time.monotonic()
        loss, must_save, must_stop = self.cluster.sum(
            [loss, now >= self.next_save, now >= self.deadline]
        )
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}")
        self.position.loss_sum += loss
        self.display.advance(self.position.step, loss / len(losses))
        return bool(must_save), bool(must_stop)

    def _end_epoch(self) -> None:
        self._require_finite_weights()
        position, model = self.position, self.trainer.kept
        if self.cluster.size > 1:
            shared = self.cluster.from_leader(lambda: [buffer.cpu() for buffer in model.buffers()])
            for buffer, leaders in zip(model.buffers(), shared, strict=True):
                buffer.copy_(leaders)
        epoch = Epoch(
            epoch=len(position.history) + 1,
            loss=position.loss_sum / len(self.batches),
            learning_rate=self._rate(position.step - 1),
            images=len(self.batches) * self.batches.batch_size,
            seconds=position.seconds,
            loading_seconds=position.loading_seconds,
            validation=self.validate(model),
        )
        self.position = Position(position.step, history=[*position.history, epoch])
        # The state comes last: after a kill before it, the resumed run writes these again.
        self.cluster.from_leader(lambda: self._save_results(epoch))
        self._save_state()
        self.display.end_epoch(epoch)

    def _save_results(self, epoch: Epoch) -> None:
        record = {
            "epoch": epoch.epoch,
            "validation": asdict(epoch.validation),
            "recipe": asdict(self.trainer.recipe),
        }
        is_best = self.position.best is epoch
        for path in [self.folder.best] * is_best + [self.folder.last]:
            save_model(self.trainer.kept, path, metadata={"training": record})
        self.folder.save_metrics(self.position.history)
        self.folder.drop_replaced()

    def _save_state(self) -> None:
        started = time.monotonic()
        self.cluster.from_leader(
            lambda: self.folder.save_state(self.identity, self.position, self.trainer.state())
        )
        now = time.monotonic()
        self.next_save = now + max(SECONDS_BETWEEN_SAVES, (now - started) / _LARGEST_SAVING_SHARE)

    def _rate(self, step: int) -> float:
        recipe = self.trainer.recipe
        return recipe.learning_rate_at(step, recipe.epochs * len(self.batches))

    def _require_finite_weights(self) -> None:
        finite = torch.stack([value.isfinite().all() for value in self.trainer.state().values()])
        if self.cluster.sum([not finite.all()])[0]:
            raise self._diverged("a weight is not finite")

    def _diverged(self, cause: str) -> TrainingDiverged:
        done = len(self.position.history)
        kept = f"{self.folder.last} holds epoch {done}" if done else "no epoch had ended"
        return TrainingDiverged(
            f"{cause} at step {self.position.step:,}, in epoch {done + 1}; {kept}. "
            f"Try a learning rate below {self.trainer.recipe.learning_rate:g}"
        )

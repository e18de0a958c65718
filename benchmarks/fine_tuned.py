"""Networks as users bring them: published weights, fine-tuned on a small task."""

from pathlib import Path
from typing import NamedTuple

import timm
import torch
from torch.nn import functional

from gcdm_fast.data import ImageLoader, Preprocessing, SplitRecord, open_training_set
from gcdm_fast.data.sources import open_test_set

TEN_CLASSES = ["apple", "bee", "bus", "can", "fox", "lamp", "rose", "sea", "tank", "wolf"]


class Task(NamedTuple):
    weights: str
    side: int = 64
    # Of the data's training images: those to train on, and those to hold out.
    training: int = 3000
    held_out: int = 2000
    classes: list[str] | None = TEN_CLASSES
    data: str = "cifar100"
    epochs: int = 4
    rate: float = 1e-3
    # Only the classifier is trained.
    frozen: bool = False


TASKS = {
    "ResNet-18": Task("resnet18.a1_in1k", rate=2e-3),
    "MobileNetV3": Task("mobilenetv3_large_100.ra_in1k", epochs=6),
    "DeiT-Tiny": Task("deit_tiny_patch16_224.fb_in1k", rate=3e-4),
    "ResNet-18, 100 classes": Task("resnet18.a1_in1k", 64, 10_000, 5000, None, epochs=3, rate=2e-3),
    "ResNet-18, Fashion-MNIST": Task(
        "resnet18.a1_in1k", classes=None, data="fashion-mnist", epochs=3, rate=2e-3
    ),
    "ResNet-50, 224 pixels": Task("resnet50.a1_in1k", 224, 1000, 1000, frozen=True),
}


class Parts(NamedTuple):
    """Each is (images, labels)."""

    training: tuple[torch.Tensor, torch.Tensor]
    held_out: tuple[torch.Tensor, torch.Tensor]
    test: tuple[torch.Tensor, torch.Tensor]


class _Labels(NamedTuple):
    num_classes: int
    class_names: tuple[str, ...]
    metadata: dict


def parts_of(task: Task, data: str, root: Path | None) -> Parts:
    training, skipped = open_training_set(data, task.classes, root=root)
    names = training.class_names
    record = {"split": vars(SplitRecord.of(training.select([0]), skipped))}
    test = open_test_set(data, _Labels(len(names), names, record), root=root)
    statistics = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    preprocessing = Preprocessing(image_size=task.side, **statistics)

    def tensors(images, *counts):
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        for rows in order.split([*counts, len(images) - sum(counts)])[: len(counts)]:
            loader = ImageLoader(images.select(rows.tolist()), preprocessing)
            yield tuple(torch.cat(part).contiguous() for part in zip(*loader, strict=True))

    return Parts(*tensors(training, task.training, task.held_out), *tensors(test, len(test)))


def fine_tuned(task: Task, parts: Parts, path: Path) -> torch.nn.Module:
    """It is trained once, and kept in `path`."""
    torch.manual_seed(0)
    options = {"img_size": task.side} if "deit" in task.weights else {}
    classes = int(parts.training[1].max()) + 1
    network = timm.create_model(task.weights, not path.exists(), num_classes=classes, **options)
    if not path.exists():
        (_fit_classifier if task.frozen else _train)(network, task, *parts.training)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), path)
    network.load_state_dict(torch.load(path))
    return network.eval()


@torch.enable_grad()
def _train(network, task, images, labels, batch=50):
    network.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    steps = task.epochs * len(labels.split(batch))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, task.rate, steps)
    for _ in range(task.epochs):
        for rows in torch.randperm(len(images)).split(batch):
            some = images[rows]
            if some.ndim == 4:
                some = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, some, some.flip(3))
                some = some.roll(torch.randint(-4, 5, (2,)).tolist(), (2, 3))
            functional.cross_entropy(network(some), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    network.to(memory_format=torch.contiguous_format)


@torch.no_grad()
def _fit_classifier(network, task, images, labels):
    network.eval()
    pooled = [network.forward_head(network.forward_features(x), True) for x in images.split(8)]
    _train(network.get_classifier(), task._replace(epochs=60, rate=0.01), torch.cat(pooled), labels)

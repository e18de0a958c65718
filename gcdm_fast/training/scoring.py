"""Evaluating with several processes, so that each image counts once."""

import torch

from gcdm_fast.data import ImageLoader, LabelledImages
from gcdm_fast.data.cache import cached_if_small
from gcdm_fast.inference.loaders import labelled_logits
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.tally import Evaluation, Tally
from gcdm_fast.models import MultiExitModel
from gcdm_fast.training.cluster import Cluster


class Scorer:
    """Each process scores its own share of the images; the shares differ in size, unpadded."""

    def __init__(
        self, images: LabelledImages, model: MultiExitModel, cluster: Cluster, workers: int | None
    ) -> None:
        self.cluster = cluster
        share = images.select(range(cluster.rank, len(images), cluster.size))
        loader = ImageLoader(share, model.preprocessing, workers=workers, device=cluster.device)
        self.loader = cached_if_small(loader)

    def __call__(self, model: MultiExitModel) -> Evaluation:
        tally = Tally(model.num_exits, model.num_classes, self.cluster.device)
        if len(self.loader):
            for batch in labelled_logits(Runtimes(model), self.loader):
                tally.add(*batch)
        tally.counts.copy_(
            torch.tensor(self.cluster.sum(tally.counts.tolist()), dtype=torch.float64)
        )
        return tally.evaluation()

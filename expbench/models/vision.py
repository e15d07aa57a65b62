"""What the image classifiers share: random images and their loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from expbench.models.workload import MakeBatch


def labelled_images(shape: Sequence[int], classes: int) -> MakeBatch:
    def batch(size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        images = torch.randn(size, *shape, generator=generator)
        return images, torch.randint(classes, (size,), generator=generator)

    return batch


def class_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)

"""The embedder's loss terms: identity, SFT, order adversary, triplet and distillation."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot, softplus

from mslg.models.adversary import OrderAdversary
from mslg.models.mhn import MixedOrderNetwork
from mslg.models.sft import spectral_transform
from mslg.training.config import LossConfig


class Objective(nn.Module):
    """Wraps the network with the layers that only training needs: the classifiers and the adversary."""

    def __init__(self, network: MixedOrderNetwork, identity_count: int, config: LossConfig) -> None:
        super().__init__()
        model_config = network.config
        self.network, self.config = network, config
        self.classifiers = nn.Parameter(
            0.001 * torch.randn(model_config.branches, model_config.parts, identity_count, model_config.embedding_size)
        )
        self.adversary = (
            OrderAdversary(model_config.embedding_size) if config.adversary and model_config.branches > 1 else None
        )

    def forward(self, images: Tensor, labels: Tensor, targets: Tensor | None = None) -> dict[str, Tensor]:
        """Return the weighted loss terms, whose sum is the loss.

        Args:
            images: uint8 RGB (batch, height, width, 3). Those after the last label are used only for distillation.
            labels: The identity indices of the first `len(labels)` images.
            targets: The teacher's L2-normalised embeddings (batch, descriptor_size).
        """
        config, labelled_count = self.config, len(labels)
        pooled = self.network.pool(images)
        with torch.autocast(images.device.type, enabled=False):
            if config.sft and labelled_count:
                # Each branch and part has a separate graph. In a joint graph, an image's nearest neighbours would be
                # its own features from other branches and parts.
                pooled = torch.cat([pooled, spectral_transform(pooled[:, :, :labelled_count], config.sigma)], 2)
            embeddings = self.network.embed(pooled)
            raw, transformed = embeddings[:, :, :labelled_count], embeddings[:, :, len(images) :]
            concatenated = self.network.concatenate_embeddings(embeddings[:, :, : len(images)])
            terms = (
                self._compute_supervised_terms(raw, transformed, concatenated[:labelled_count], labels)
                if labelled_count
                else {}
            )
            if targets is not None:
                terms["distillation"] = config.distillation * (1 - (concatenated * targets).sum(1)).mean()
        return terms

    def _compute_supervised_terms(
        self, raw: Tensor, transformed: Tensor, concatenated: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        config = self.config
        terms = {"identity": self.compute_identity_loss(raw, labels) / (1 + config.sft)}
        if config.sft:
            terms["sft"] = config.sft * self.compute_identity_loss(transformed, labels) / (1 + config.sft)
        if self.adversary:
            terms["adversary"] = config.adversary * self.adversary(raw)
        if config.triplet:
            terms["triplet"] = config.triplet * compute_triplet_loss(concatenated, labels)
        return terms

    def compute_identity_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return cross-entropy, summed over parts and averaged over branches, for (branches, parts, batch, size)."""
        config = self.config
        inputs = config.scale * normalize(embeddings, dim=-1) if config.scale else embeddings
        if config.margin:
            penalty = config.scale * config.margin * one_hot(labels, self.classifiers.shape[2])
            logits = inputs @ normalize(self.classifiers, dim=-1).mT - penalty
        else:
            logits = inputs @ self.classifiers.mT
        branches, parts = logits.shape[:2]
        repeated_labels = labels.repeat(branches * parts)
        return parts * cross_entropy(logits.flatten(0, 2), repeated_labels, label_smoothing=config.smoothing)


def compute_triplet_loss(embeddings: Tensor, labels: Tensor, scale: float = 10) -> Tensor:
    """Return the soft-margin batch-hard triplet loss (Hermans et al., 2017) on cosine similarities times `scale`.

    `embeddings` is (batch, size) and L2-normalised.
    """
    cosines, is_same_identity = embeddings @ embeddings.T, labels[:, None] == labels
    hardest_positive, hardest_negative = (
        cosines.masked_fill(~is_same_identity, 1).amin(1),
        cosines.masked_fill(is_same_identity, -1).amax(1),
    )
    return softplus(scale * (hardest_negative - hardest_positive)).mean()

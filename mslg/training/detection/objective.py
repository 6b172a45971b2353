"""The detector's loss: task-aligned assignment (TOOD, Feng et al., 2021), cross-entropy and GIoU."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from mslg.data.scenes import IGNORED, PERSON
from mslg.models.detector import PersonDetector
from mslg.runtime.detection.cells import make_cell_grid

_CELLS_PER_PERSON = 10
_SCORE_POWER = 0.5  # alignment is the score to this power, times the sixth power of the IoU
_BOX_WEIGHT = 3.0
_EPSILON = 1e-7


class DetectionObjective(nn.Module):
    def __init__(self, network: PersonDetector) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the weighted score and box losses.

        `images` is uint8 RGB (batch, height, width, 3). `labels` is (batch, boxes, 5): a box, then PERSON, IGNORED, or
        0 for padding.
        """
        distances, logits = self.network.predict(images)
        with torch.autocast(images.device.type, enabled=False):
            grid = torch.from_numpy(make_cell_grid(tuple(images.shape[1:3]))).to(images.device, non_blocking=True)
            centres = (grid[:, :2] + 0.5) * grid[:, 2:]
            pixel_distances = distances * grid[:, 2:]
            boxes = torch.cat([centres - pixel_distances[..., :2], centres + pixel_distances[..., 2:]], -1)
            target_boxes, target_scores, loss_mask = assign_targets(boxes, logits.sigmoid(), centres, labels)
            normaliser = target_scores.sum().clamp_min(1)
            score_loss = binary_cross_entropy_with_logits(logits, target_scores, loss_mask.float(), reduction="sum")
            box_loss = compute_giou_loss(boxes, target_boxes) * target_scores
        return {"score": score_loss / normaliser, "box": _BOX_WEIGHT * box_loss.sum() / normaliser}


@torch.no_grad()
def assign_targets(boxes: Tensor, scores: Tensor, centres: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's target box, its target score, and whether it contributes to the score loss.

    A person is assigned to the cells inside their box whose predictions are best aligned with it. The highest target
    score among those cells equals their highest IoU. No shape depends on a value, so the host never waits for a GPU.

    Args:
        boxes: Predicted boxes (batch, cells, 4) in pixels.
        scores: Predicted scores (batch, cells).
        centres: Cell centres (cells, 2) in pixels.
        labels: Labels (batch, boxes, 5), as for `DetectionObjective`.
    """
    label_boxes, label_classes = labels[:, :, None, :4], labels[:, :, None, 4]
    x, y = centres.T
    is_inside = (
        (x > label_boxes[..., 0]) & (y > label_boxes[..., 1]) & (x < label_boxes[..., 2]) & (y < label_boxes[..., 3])
    )
    intersection, union = _compute_overlap_areas(boxes[:, None], label_boxes)
    ious = intersection.div_(union).mul_(is_inside & (label_classes == PERSON))
    alignment = scores[:, None] ** _SCORE_POWER * (ious**3).square_()  # pow is slow on a CPU above the third power
    is_assigned = (alignment >= alignment.topk(_CELLS_PER_PERSON).values[..., -1:]) & (alignment > 0)
    assigned_labels = (ious * is_assigned).max(1, keepdim=True).indices
    is_assigned &= assigned_labels == torch.arange(labels.shape[1], device=labels.device)[:, None]
    alignment *= is_assigned
    max_iou = (ious * is_assigned).amax(2, keepdim=True)
    target_scores = (alignment * (max_iou / alignment.amax(2, keepdim=True).clamp_min(1e-20))).amax(1)
    target_boxes = labels[..., :4].gather(1, assigned_labels.mT.expand(-1, -1, 4))
    loss_mask = (target_scores > 0) | ~(is_inside & (label_classes == IGNORED)).any(1)
    return target_boxes, target_scores, loss_mask


def compute_giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return 1 - GIoU (Rezatofighi et al., 2019) of corresponding boxes (..., 4).

    torchvision's version indexes with a boolean mask, which makes the host wait for a GPU.
    """
    intersection, union = _compute_overlap_areas(boxes, targets)
    hull_size = boxes[..., 2:].maximum(targets[..., 2:]) - boxes[..., :2].minimum(targets[..., :2])
    hull = hull_size[..., 0] * hull_size[..., 1] + _EPSILON
    return 1 - intersection / union + (hull - union) / hull


def _compute_overlap_areas(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the areas of the intersection and of the union, which is positive, of broadcastable boxes (..., 4)."""
    left, top, right, bottom = first.movedim(-1, 0).contiguous()
    other_left, other_top, other_right, other_bottom = second.movedim(-1, 0).contiguous()
    width = (right.minimum(other_right) - left.maximum(other_left)).clamp_min(0)
    height = (bottom.minimum(other_bottom) - top.maximum(other_top)).clamp_min(0)
    intersection = width * height
    area, other_area = (right - left) * (bottom - top), (other_right - other_left) * (other_bottom - other_top)
    return intersection, (area + _EPSILON) + other_area - intersection

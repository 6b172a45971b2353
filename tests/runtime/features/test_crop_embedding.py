import numpy as np
import pytest

from mslg import Embedder
from mslg.detections import Detections
from mslg.runtime.features.crop_embedding import CropEmbedder
from mslg.runtime.tracking.config import TrackingConfig
from tests.support.footage import get_person_crop


@pytest.mark.parametrize(
    ("true_ids", "other_left", "expected_indices"),
    [
        pytest.param([0] * 6, 300, [0, 2, 4], id="isolated"),
        pytest.param([0] * 6, 30, [0, 1, 2, 3, 4, 5], id="overlapping"),
        pytest.param([0, 2, 2, 2, 2, 2], 300, [0, 1, 3, 5], id="replaced"),
    ],
)
def test_embedding_is_reused_only_for_isolated_unchanged_crop(true_ids, other_left, expected_indices):
    boxes, ones = np.array([[10, 0, 54, 110], [other_left, 0, other_left + 44, 110]], float), np.ones(2)
    frames = [
        Detections(boxes, ones, ones > 0, quality=ones, crop=[get_person_crop(true_id), get_person_crop(1)])
        for true_id in true_ids
    ]
    with Embedder() as embedder:
        results = CropEmbedder(embedder, TrackingConfig()).embed_frames(0.2 * np.arange(len(frames)), frames)
        expected = embedder.embed([get_person_crop(true_id) for true_id in true_ids])
    assert [index for index, result in enumerate(results) if result.sharpness[0]] == expected_indices
    np.testing.assert_allclose([result.embedding[0] for result in results], expected, atol=1e-5)

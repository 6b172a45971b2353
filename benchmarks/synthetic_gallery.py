"""Large galleries of synthetic identities, written directly to the database."""

import numpy as np

from mslg import Embedder
from mslg.images import encode_jpeg
from mslg.rerank import l2_normalize
from mslg.runtime.gallery import identities, recordings
from mslg.runtime.gallery.identities import Assignment, IdentityUpdate
from mslg.runtime.gallery.weights import register_weights
from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.pipeline.indexing.indexer import IndexingResult
from mslg.runtime.pipeline.sample import load_sample_crops
from mslg.runtime.tracking.tracklet import Crop, Tracklet

FPS = 25


class SyntheticGallery:
    """Fills `database` with identities. Person 1 has the embedding of `query_photo`; the others are random."""

    def __init__(self, database, identity_count):
        self.database, self.rng, self.query_photo = database, np.random.default_rng(0), load_sample_crops()[0]
        with Embedder() as embedder:
            self.embeddings = l2_normalize(self.rng.standard_normal((identity_count, embedder.size), np.float32))
            self.embeddings[0], self.weights_hash = embedder.embed([self.query_photo])[0], embedder.weights_hash
        register_weights(database, self.weights_hash, None)
        self.ids = [database.insert("people", name="") for _ in range(identity_count)]
        self.crops = [Crop(0, encode_jpeg(self.query_photo))]

    def add_recording(self, camera, start, person_indices, samples_per_tracklet, duration_s=60, with_crops=True):
        """Add a recording in which the people at `person_indices` appear in sequence, and return its id.

        Each has one tracklet with `samples_per_tracklet` rows at 5 Hz.
        """
        recording = recordings.add_recording(self.database, (288, 360))
        recordings.set_camera_and_start(self.database, recording, camera, camera, start)
        indexing_result = IndexingResult([], np.arange(duration_s * FPS) / FPS, (288, 360), [], True)
        recordings.set_indexing_result(self.database, recording, indexing_result, [])
        recordings.confirm_recordings(self.database, [recording])
        calibration = Calibration(np.zeros_like(self.embeddings[0]), 0.24)
        update = IdentityUpdate(self.weights_hash, calibrations={recording: calibration})
        noisy_embeddings = self.embeddings[person_indices] + 0.04 * self.rng.standard_normal(
            (len(person_indices), self.embeddings.shape[1]), np.float32
        )
        for visit_index, (person_index, embedding) in enumerate(zip(person_indices, noisy_embeddings, strict=True)):
            times_s = duration_s * visit_index / len(person_indices) + np.arange(samples_per_tracklet) / 5
            rows = np.array([[time_s * FPS + 1, time_s, 100, 50, 140, 150, 0.9, 0, 0, 1] for time_s in times_s])
            tracklet = Tracklet(rows, embedding, 5.0, self.crops * with_crops, recording=recording, log_odds=5.0)
            update.assignments.append(Assignment(self.ids[person_index], [tracklet]))
        identities.commit_update(self.database, update)
        return recording

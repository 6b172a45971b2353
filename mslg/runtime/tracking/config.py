"""The settings of sampling, feature extraction and association. One set of defaults serves all footage."""

from dataclasses import dataclass, field

from mslg.runtime.tracking.motion import MotionModel
from mslg.runtime.tracking.tracklet import MIN_SAMPLE_PERIOD_FRACTION


@dataclass(frozen=True)
class TrackingConfig:
    """The thresholds of tracking. Times are in seconds, and lengths are in body heights unless stated otherwise."""

    # Sampling and the motion gate
    min_sample_period_fraction: float = MIN_SAMPLE_PERIOD_FRACTION
    max_detector_idle_s: float = 2.0  # longest interval without detection while nothing moves
    changed_levels: int = 12  # grey-level difference above which a thumbnail pixel counts as changed
    changed_pixels: int = 2  # number of changed pixels that triggers detection

    # Tiled inference on large frames. Pixels are those of the downscaled frame that the detector receives.
    small_person_pixels: float = 32  # height below which whole-frame detection misses many people
    tile_scale: float = 4  # upper bound on a tile's magnification; a tile is never upsampled
    min_tile_scale: float = 2  # disables tiling for 720p
    max_tile_box_height: float = 1.5  # multiple of small_person_pixels; taller boxes come from the whole frame only
    tile_border: float = 0.05  # a box this close to a tile's edge may be truncated
    min_motion_region_pixels: float = 4  # height
    motion_region_margin: float = 0.4
    tile_budget_per_s: float = 0.3  # refill rate of the tile budget, which applies while no small person is present
    max_tile_budget: float = 3  # capacity of that budget, in tiles
    tile_timeout_s: float = 10  # how long the budget is waived after a small person has moved
    tiles_per_megapixel: float = 1.5  # per sampled frame, if all people are small
    max_tiles: int = 12

    # Crowds, in the same pixels
    crowd_person_pixels: float = 72  # height below which people in a crowd are separated better in a tile
    tile_person_pixels: float = 128  # height to which a tile magnifies them
    distant_person_pixels: float = 48  # a shorter person counts twice, since the whole frame misses many like them
    min_crowd_size: int = 12  # small people in one frame; the tiles that follow motion suffice for fewer
    crowd_history_s: float = 4  # how long their positions are remembered, and the camera stays crowded
    min_crowd_tile_scale: float = 1.5  # includes 720p
    crowd_tiles_per_megapixel: float = 2
    confirmation_score: float = 0.6  # from which a tile's box may start a track that the whole frame missed

    # Embedding. An isolated person's embedding is reused for up to embed_period_s.
    embed_period_s: float = 0.35
    same_box_iou: float = 0.4  # between consecutive sampled frames
    max_isolated_overlap: float = 0.1  # largest fraction of an isolated box that any other box may cover
    max_colour_difference: float = 14  # mean absolute difference between two colour summaries, in 8-bit levels
    reembed_quality_ratio: float = 1.5  # quality ratio to the last embedded crop that forces a new embedding
    low_confidence_iou: float = 0.3  # IoU with a recent box that a low-confidence box needs to be embedded
    low_confidence_coverage: float = 0.8  # coverage by a high-confidence box from which a box is part of that person

    # Camera motion. A scene cut requires all three of the inlier, change and correlation conditions.
    camera_motion_changed_fraction: float = 0.02  # of a thumbnail; with less change, the camera counts as static
    edge_levels: int = 48  # grey-level range among a thumbnail pixel's neighbours, above which it is on an edge
    unchanged_edge_levels: int = 3  # grey-level difference below which such a pixel has not moved
    max_unchanged_edge_fraction: float = 0.6  # with more, the camera counts as static too
    camera_motion_min_corners: int = 8
    camera_motion_noise_pixels: float = 0.3  # in thumbnail pixels; smaller shifts would accumulate on a fixed camera
    inlier_pixels: float = 2.0  # in thumbnail pixels; largest deviation of an inlier from the background's shift
    scene_cut_inlier_fraction: float = 0.3  # a cut has a lower fraction of inlier corners
    scene_cut_changed_fraction: float = 0.25  # in a cut, at least this fraction of the frame is changed background
    scene_cut_correlation: float = 0.6  # a cut has a lower correlation between the two backgrounds

    # A recording's camera counts as moving while few corners are static. It is then sampled at twice the rate, if it
    # moves fast or its people are small.
    static_corner_pixels: float = 0.2  # in thumbnail pixels
    max_static_corner_fraction: float = 0.2
    fast_camera_shift: float = 0.06  # between two samples, as a fraction of the frame's longer side
    small_person_fraction: float = 0.2  # of the frame's height; compared with the median recent box
    moving_camera_timeout_s: float = 3  # how long after a movement the camera's position is measured in every frame

    # Crop quality
    occlusion_from_behind: float = 0.3  # weight of overlap with a person behind, relative to one in front
    min_box_aspect: float = 0.28  # width divided by height, for a fully visible, upright person
    max_box_aspect: float = 1 / 1.7
    full_quality_pixels: float = 96  # height
    min_quality: float = 0.02

    # Association. A match's score is the log density of its motion plus an appearance term.
    motion: MotionModel = field(default_factory=MotionModel)
    appearance_weight: float = 12.0  # subtracted from the score per unit of cosine distance
    appearance_decay: float = 0.6  # decay factor of a tracklet's recent appearance, per detection
    min_association_score: float = -10.0
    association_margin: float = 3.0  # by which a match must exceed the best alternative assignment

    # A tracklet is split where its appearance changes. A weight is a sum of crop qualities.
    max_split_cosine: float = 0.5  # between the mean embeddings of the two parts
    max_monochrome_split_cosine: float = 0.62  # the same in night mode
    min_weight_before_split: float = 8.0  # a lighter start is not evidence of a second person
    min_weight_after_split: float = 2.0
    max_split_trigger_cosine: float = 0.8  # of a new embedding with the tracklet's mean; above it, no split is sought

    # Stored crops
    crop_spacing_s: float = 0.9

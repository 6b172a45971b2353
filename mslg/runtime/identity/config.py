"""The settings of identity resolution."""

from dataclasses import dataclass, field

from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.motion import MotionModel


@dataclass(frozen=True)
class IdentityConfig:
    """The thresholds and priors of identity resolution.

    A weight is a sum of crop qualities: one second of unoccluded view weighs 5. Odds are the odds that two tracks
    show the same person.
    """

    # Calibration on negative pairs, which are tracklets that one camera shows simultaneously
    prior_shared_cosine: float = 0.15  # prior for the cosine that a camera adds to negative pairs
    prior_monochrome_shared_cosine: float = 0.25  # the same in night mode, where all people look more alike
    prior_std: float = 0.22  # of negative-pair cosines; high, because a low-traffic camera may have no negative pairs
    prior_pairs: float = 5.0  # strength of those two priors, in pairs
    max_offset_fraction: float = 0.95  # largest fraction of a camera's mean embedding that is subtracted
    threshold_std_count: float = 1.5  # standard deviations from the mean negative-pair cosine to even odds

    # Appearance
    log_odds_slope: float = 18.0  # log odds per unit of cosine
    half_reliable_weight: float = 1.0  # weight at which reliability is 0.5
    prior_threshold: float = 0.47  # even-odds cosine until there are enough identities to estimate it
    prior_identity_count: float = 50.0  # strength of that prior, in identities
    min_candidates: int = 4  # lower bound on the candidate count, because a new person can always appear
    max_impostor_cosine: float = 0.64  # cap on an impostor's cosine, as a more similar one may be the same person
    max_similar_fraction: float = 0.004  # largest fraction of people who are that similar to any one person
    min_cross_mode_scale: float = 0.7  # of cosines between colour and monochrome tracklets, which are divided by it
    prior_cross_mode_count: float = 10.0  # strength of that value as a prior, in tracklets of the less frequent mode
    small_crop_pixels: float = 47  # height up to which appearance alone is too weak for a merge
    log_odds_per_crop_pixel: float = 0.15  # limit on the log odds from appearance alone, per pixel above that height
    neighbours: int = 16  # per track, in the nearest-neighbour graph

    # Transition prior
    prior_matches: float = 2.0  # strength of a transition's prior rate, in matches
    min_return_odds: float = 0.48
    max_return_odds: float = 3.0
    min_third_visit_factor: float = 0.1

    # Ground plane. Lengths are in body heights.
    foot_point_period_s: float = 0.4
    foot_point_independence_s: float = 1.2  # interval after which a foot point is independent evidence
    min_foot_point_quality: float = 0.2
    min_homography_identities: int = 3  # matched on both cameras; a fit to fewer is evidence only in favour of merges
    min_foot_points: int = 30
    min_homography_std: float = 0.08
    max_homography_std: float = 0.3  # above it, the two cameras do not share a ground plane and a clock
    outlier_box_fraction: float = 0.05
    max_position_log_odds: float = 6.0
    max_undated_views: int = 8  # up to this many undated views are assumed to start simultaneously

    # Motion from the end of one tracklet to the start of another
    motion: MotionModel = field(default_factory=MotionModel)
    max_tracklet_gap_s: float = 4.0
    typical_occlusion_s: float = 1.5  # time constant with which an occluded person's position becomes unknown
    stationary_window_s: float = 2.0  # someone who travels at most max_stationary_travel in it is standing still
    max_stationary_travel: float = 0.25  # in body heights
    stationary_speed_std: float = 0.06  # in body heights per second
    max_stationary_gap_s: float = 8.0  # these two replace the values above for someone who is standing still
    typical_stationary_occlusion_s: float = 4.0
    perfect_fit_odds: float = 40.0
    min_reappearance_fraction: float = 0.02  # above 0, because an erroneous box can be at any position
    negligible_odds: float = 0.003  # a tracklet gap with lower odds is no evidence for a merge
    negligible_reappearance_fraction: float = 0.3  # a gap with a higher fraction is little evidence against one

    same_body_log_odds_per_s: float = 8.0  # that two boxes show one person, while one stays on the other's torso

    # Decision thresholds, in log odds, and photo search
    high_confidence_merge_log_odds: float = 2.0  # for the first round, which the transition prior and homographies use
    min_merge_log_odds: float = 0.5  # above 0, because two ids for one person do less harm than one id for two
    min_photo_match_log_odds: float = 1.5
    photo_impostor_count: float = 7.0  # added to `min_candidates`, because a photo may show anyone
    photo_weight: float = 4.0  # a user selected the photo, so it weighs more than one video crop
    photo_sigma: float = 0.02  # for SFT among a person's tracklets; a higher value dilutes the one matching viewpoint
    identity_mean_fraction: float = 0.25  # of a photo's score; the remainder comes from the best viewpoint

    # False positives. A score counts as low if it is below either the deficit threshold or the fraction threshold.
    min_visible_s: float = 0.4  # of unoccluded view
    occluded_duration_factor: float = 4.0  # a small or partly occluded person needs this many times as long
    min_score_deficit: float = 0.03  # lower bound on the deficit threshold, measured down from a score of 1
    score_deficit_factor: float = 5.0  # deficit threshold, as a multiple of the view's median deficit
    low_score_fraction: float = 0.65  # of the view's median score, for detectors whose scores never approach 1
    min_moving_score_fraction: float = 0.85  # lower bound on that median, relative to the median of moving people
    min_static_scene_score: float = 0.6  # the lower bound where nobody moves
    low_quality: float = 0.5
    max_static_object_pixels: float = 48
    max_flicker_s: float = 3.0

    # Reflections. Lengths are in body heights.
    min_mirror_pairs: int = 3  # of a moving person and their reflection, from which a mirror is inferred
    min_synchrony: float = 3.5  # z-score from which one pair whose strides coincide suffices
    min_mirror_cosine: float = 0.5  # of each of those pairs
    min_reflection_travel: float = 0.4  # by which the distance within each of those pairs must change
    min_reflection_cosine: float = 0.3  # of a person and their reflection, once the mirror is known
    max_reflection_error: float = 0.12  # from the position that the mirror predicts
    max_floor_reflection_offset: float = 0.06  # horizontally, from its person
    max_floor_reflection_score: float = 0.8  # as a fraction of its person's detection score
    min_reflected_fraction: float = 0.5  # of a tracklet's duration

    # A camera's recordings
    tracking: TrackingConfig = field(default_factory=TrackingConfig)  # joins tracklets across file boundaries
    revision_s: float = 120.0  # new footage may revise the ids of footage within this interval of it
    context_s: float = 30.0  # footage within this further interval keeps its ids, but is used as evidence
    recent_tracklets: int = 200  # per camera, used for calibration
    transition_prior_tracklets: int = 1000  # a gallery's latest tracklets, to which the transition prior is fitted
    max_batch_tracklets: int = 6000  # more are resolved in batches, because the cost is quadratic
    max_tracklets_per_identity: int = 256  # the latest tracklets, which form a gallery identity's appearance

    # Live ids
    live_revision_s: float = 6.0  # interval from a tracklet's start in which its id may be revised
    live_resolution_period_s: float = 1.0  # interval between resolutions of revisable and still unassigned tracklets
    live_max_wait_s: float = 2.0  # how long a new tracklet without an id triggers resolution at every sampled frame
    live_merge_period_s: float = 4.0  # longest interval between searches for duplicate ids while people are in view
    live_merge_log_odds: float = 2.0  # from which two ids are merged, whatever their age
    min_pinned_log_odds: float = 2.0  # from which a track receives a pinned id on appearance alone
    early_pinned_log_odds: float = 3.0  # added to min_pinned_log_odds for a track of weight 0
    full_pinned_match_weight: float = 10.0  # weight at which that addition has fallen linearly to 0
    provisional_id_s: float = 2.0  # how long a person who was too brief to confirm keeps a provisional id once lost
    min_provisional_weight: float = 0.3
    max_provisional_log_odds: float = -1.0  # of the best match; above it, a new track waits for more evidence
    provisional_score_deficit_factor: float = 2.0  # largest deficit below a score of 1, as a multiple of the median
    live_tracklets: int = 320  # the latest tracklets that each resolution uses, divided among the cameras
    min_live_tracklets: int = 40  # per camera

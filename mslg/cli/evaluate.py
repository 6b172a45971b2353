from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from mslg.cli.options import Backend, DetectorSize, Json
from mslg.cli.score_tables import print_scores


def evaluate(
    dataset: Annotated[Path, Argument(help="A data set. With --truth: the results of `reid`, or a video.")],
    model: Annotated[
        list[str] | None, Option(help="A bundle or a checkpoint. Repeat it to compare models. [default: bundled]")
    ] = None,
    backend: Backend = None,
    detector: Annotated[
        list[str] | None, Option(help="A detector, as for `reid`. Repeat it to compare detectors. [default: bundled]")
    ] = None,
    detector_size: DetectorSize = None,
    rerank: Annotated[Literal["none", "sft", "k-reciprocal"], Option(help="The re-ranking method.")] = "none",
    sft_top: Annotated[int, Option(min=1, help="How many results SFT reorders.")] = 50,
    sft_sigma: Annotated[float, Option(min=0.001, help="SFT's temperature.")] = 0.1,
    figures: Annotated[
        Path | None, Option(help="A new directory for the CMC plot, top matches and attention maps.")
    ] = None,
    truth: Annotated[
        list[Path] | None,
        Option(help="MOTChallenge ground truth: a file, or a directory of sequences. May be repeated."),
    ] = None,
    ids: Annotated[
        Literal["auto", "shared", "separate"],
        Option(
            help="Whether an id is the same person in every --truth. auto: separate for NAME/gt/gt.txt, else shared."
        ),
    ] = "auto",
    frames: Annotated[
        Literal["auto", "all", "annotated"],
        Option(help="The frames to score. auto: all, unless the truth is sparse or covers only part of the video."),
    ] = "auto",
    as_json: Json = False,
) -> None:
    """Score embedders on a data set. With --truth, score `reid` results, or detectors on a video."""
    if truth and model:
        raise BadParameter(
            "--model is scored on a data set, not against --truth. To score its tracks, run `reid` with it."
        )
    if not truth and (ids, frames) != ("auto", "auto"):
        raise BadParameter("--ids and --frames require --truth.")
    if truth and _is_video_source(dataset):
        from mslg.evaluation.detections import score_detector
        from mslg.evaluation.ground_truth import list_truth_files
        from mslg.runtime.detection.detector import Detector

        truth_files = [file for path in truth for file in list_truth_files(path)]
        if len(truth_files) > 1:
            raise BadParameter(
                f"--truth names {len(truth_files)} files, but the detector is scored on one video. Give one."
            )
        names: Sequence[str | None] = detector or [None]
        with ExitStack() as stack:
            detectors = [
                stack.enter_context(closing(Detector(name, backend, detector_size, validate=False))) for name in names
            ]
            all_scores = [score_detector(dataset, truth_files[0], loaded, frames) for loaded in detectors]
        print_scores("detector", names, all_scores, as_json)
    elif detector or detector_size:
        raise BadParameter("--detector and --detector-size require a video and --truth.")
    elif truth:
        from mslg.evaluation.tracks import score_tracks

        print_scores("results", [str(dataset)], [score_tracks(dataset, truth, ids, frames)], as_json)
    else:
        from mslg.evaluation.evaluator import evaluate_models

        names = model or [None]
        model_scores = evaluate_models(dataset, names, backend, rerank, sft_top, sft_sigma, figures)
        print_scores("model", names, [scores.as_dict() for scores in model_scores], as_json)


def _is_video_source(path: Path) -> bool:
    """Return whether `path` is a video or an image sequence, as opposed to `reid` results."""
    from mslg.runtime.video.image_sequences import list_frame_files

    if path.is_dir():
        return bool(list_frame_files(path)) and not (path / "sightings.csv").exists()
    return path.suffix.lower() not in (".txt", ".csv")

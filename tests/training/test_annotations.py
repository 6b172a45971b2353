import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from mslg import SAMPLE_VIDEO, MslgError
from mslg.data.scenes import IGNORED, PERSON
from mslg.images import encode_jpeg, read_image
from mslg.runtime.video.reader import VideoFile
from mslg.training.config import load_config
from mslg.training.detection.annotations.boxes import read_image_size
from mslg.training.detection.annotations.discovery import load_annotated_set
from mslg.training.detection.task import DetectorTask
from mslg.training.loop import train

IMAGE = encode_jpeg(np.zeros((100, 200, 3), np.uint8))
LABELS = [[40, 10, 60, 70, PERSON]]
YOLO_BOX, YOLO_CAR = "0.25 0.4 0.1 0.6", "0.7 0.5 0.3 0.2"
MOT_ROWS = "1,1,41,11,20,60,1,1,1\n"
SMALL_SETTINGS = ["init=random", "model.backbone=mobilenetv4_conv_small_035", "mosaic.side=64", "batch_mosaics=2"]
SMALL_SETTINGS += ["teachers=['missing.npz']", "device=cpu"]


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def make_coco(file_name="a.jpg", size=(200, 100), person="person", **fields):
    boxes = [{"category_id": 2, "bbox": [40, 10, 20, 60]} | fields, {"category_id": 1, "bbox": [90, 40, 60, 20]}]
    return json.dumps(
        {
            "images": [{"id": 0, "file_name": file_name, "width": size[0], "height": size[1]}],
            "annotations": [{"image_id": 0} | box for box in boxes],
            "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": person}],
        }
    )


def get_labels(scenes):
    return [labels.round(3).tolist() for _, labels in scenes]


ULTRALYTICS = {
    "images/train/a.jpg": IMAGE,
    "labels/train/a.txt": f"1 {YOLO_BOX}\n0 {YOLO_CAR}\n",
    "data.yaml": "path: /moved/elsewhere\ntrain: images/train\nnames:\n  0: car\n  1: Person\n",
}
COCO = {"annotations/instances_default.json": make_coco(), "images/default/a.jpg": IMAGE}
LAYOUTS = {
    "ultralytics": (ULTRALYTICS, "."),
    "ultralytics-yaml": (ULTRALYTICS, "data.yaml"),
    "ultralytics-images": (ULTRALYTICS, "images/train"),
    "roboflow-yolo": (
        {
            "train/images/a.rf.1.jpg": IMAGE,
            "train/labels/a.rf.1.txt": f"\ufeff1\t{YOLO_BOX}\r\n\r\n",
            "data.yaml": "train: ../train/images\nnames: ['car', 'people']",
        },
        "data.yaml",
    ),
    "cvat-yolo": (
        {"obj_train_data/a.PNG": IMAGE, "obj_train_data/a.txt": f"1 {YOLO_BOX}", "obj.names": "car\npedestrian\n"},
        ".",
    ),
    "cvat-ultralytics": (
        ULTRALYTICS | {"data.yaml": "train: train.txt\nnames: [car, person]", "train.txt": "data/images/train/a.jpg"},
        "data.yaml",
    ),
    "yolo-without-names": ({"a.jpg": IMAGE, "a.txt": f"0 {YOLO_BOX} 0.9\n2 {YOLO_CAR}"}, "."),
    "yolo-polygon": ({"a.jpg": IMAGE, "a.txt": "0 0.2 0.1 0.3 0.2 0.25 0.7"}, "."),
    "yolo-pose": (
        {"a.jpg": IMAGE, "a.txt": f"0 {YOLO_BOX} 0.2 0.2", "data.yaml": "names: [person]\nkpt_shape: [1, 2]"},
        ".",
    ),
    "cvat-coco": (COCO | {"annotations/captions.json": '{"images": [], "annotations": []}'}, "."),
    "coco-file": (COCO, "annotations/instances_default.json"),
    "label-studio-coco": ({"result.json": make_coco("C:\\upload\\1\\a.jpg"), "images/a.jpg": IMAGE}, "."),
    "resized-coco": ({"a.json": make_coco(size=(400, 200), bbox=[80, 20, 40, 120]), "a.jpg": IMAGE}, "."),
    "mot17": (
        {f"MOT17-02-{name}/img1/000001.jpg": IMAGE for name in ("DPM", "SDP")}
        | {f"MOT17-02-{name}/gt/gt.txt": MOT_ROWS for name in ("DPM", "SDP")},
        ".",
    ),
    "cvat-mot": (
        {
            "img1/frame_000000.PNG": IMAGE,
            "gt/gt.txt": "1,1,41,11,20,60,1,2,1.0\n1,2,90,40,60,20,1,1,1.0",
            "gt/labels.txt": "car\nperson",
        },
        "gt/gt.txt",
    ),
    "frames-from-zero": ({"door/0.jpg": IMAGE, "door.gt.txt": MOT_ROWS}, "door"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_person_box(tmp_path, layout):
    files, source = LAYOUTS[layout]
    training, validation = load_annotated_set(write_files(tmp_path, files) / source)
    assert (get_labels(training), validation) == ([LABELS], [])


def test_crowds_distractors_and_hidden_people_are_ignored(tmp_path):
    rows = MOT_ROWS + "1,2,1,1,20,60,1,1,0.1\n1,3,191,1,20,60,0,7,1\n1,4,1,1,20,60,0,3,1\n"
    write_files(tmp_path, {"mot/img1/1.jpg": IMAGE, "mot/gt/gt.txt": rows})
    write_files(tmp_path, {"coco/a.jpg": IMAGE, "coco/a.json": make_coco(iscrowd=1)})
    expected = [*LABELS, [0, 0, 20, 60, IGNORED], [190, 0, 200, 60, IGNORED]]
    assert get_labels(load_annotated_set(tmp_path / "mot").training) == [expected]
    assert get_labels(load_annotated_set(tmp_path / "coco").training) == [[[40, 10, 60, 70, IGNORED]]]


def test_validation_split_is_held_out_and_test_split_is_unused(tmp_path):
    for split in ("train2017", "val2017", "test2017"):
        write_files(tmp_path, {f"{split}/a.jpg": IMAGE, f"annotations/instances_{split}.json": make_coco()})
    training, validation = load_annotated_set(tmp_path)
    assert [scene.path.parent.name for scene, _ in training + validation] == ["train2017", "val2017"]
    task = DetectorTask([tmp_path], load_config("detector", None, SMALL_SETTINGS), tmp_path, False)
    assert task.data_summary == "1 images with 1 people; 1 are held out"


def test_image_without_label_file_is_skipped_and_empty_file_is_background(tmp_path, caplog):
    write_files(tmp_path, {"a.jpg": IMAGE, "b.jpg": IMAGE, "c.jpg": IMAGE, "a.txt": f"0 {YOLO_BOX}", "b.txt": ""})
    assert get_labels(load_annotated_set(tmp_path).training) == [LABELS, []]
    assert "c.jpg" in caplog.text


def test_video_frames_get_their_own_boxes(tmp_path):
    video = shutil.copy(SAMPLE_VIDEO, tmp_path / "door.mp4")
    (tmp_path / "door.gt.txt").write_text("9,1,41,11,20,60,1,1,1\n3,1,1,1,20,60,1,1,1\n")
    scenes = load_annotated_set(video).training
    assert get_labels(scenes) == [[[0, 0, 20, 60, PERSON]], LABELS]
    expected = next(frame.rgb() for frame in VideoFile(video).read_frames() if frame.number == 9)
    assert scenes[1].scene.jpeg == encode_jpeg(expected)


@given(orientation=st.integers(1, 8))
def test_image_size_follows_exif_rotation(tmp_path_factory, orientation):
    path, exif = tmp_path_factory.getbasetemp() / "rotated.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (30, 20)).save(path, exif=exif)
    assert read_image_size(path) == read_image(path).shape[:2]


def test_person_classes_names_unusual_classes(tmp_path):
    write_files(tmp_path, {"a.jpg": IMAGE, "a.json": make_coco(person="worker")})
    with pytest.raises(MslgError, match=r"car, worker.*person_classes"):
        load_annotated_set(tmp_path)
    assert get_labels(load_annotated_set(tmp_path, ["Worker"]).training) == [LABELS]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"a.txt": "0 50 40 20 60"}, r"a\.txt, line 1.*fractions"),
        ({"a.txt": f"0 {YOLO_BOX}\n0 0,25 0,4 0,1 0,6"}, r"a\.txt, line 2"),
        ({"a.txt": f"3 {YOLO_BOX}", "classes.txt": "person"}, "class 3 has no name"),
        ({"a.json": make_coco()[:-20]}, r"a\.json: not valid JSON"),
        ({"a.json": ""}, r"a\.json: not valid JSON"),
        ({"a.json": make_coco().replace("categories", "classes")}, "categories: Field required"),
        ({"a.json": make_coco("b.jpg")}, "'b.jpg' was not found"),
        ({"a.json": make_coco(size=(100, 200))}, "annotated at 100x200, but is 200x100"),
        ({"a.json": make_coco(bbox=[1, 2])}, r"annotations\.0\.bbox"),
        ({"a.json": make_coco(bbox=[400, 300, 20, 60])}, "outside the 200x100 frame"),
        ({"gt/gt.txt": "2,1,41,11,20,60,1,1,1"}, "annotates frame 2"),
        ({"other.gt.txt": MOT_ROWS}, "expected its frames"),
    ],
)
def test_invalid_annotation_error_names_the_cause(tmp_path, files, expected_message):
    with pytest.raises(MslgError, match=expected_message):
        load_annotated_set(write_files(tmp_path, {"a.jpg": IMAGE} | files))


@pytest.mark.slow
def test_annotated_set_trains_without_a_teacher_unless_annotations_are_disabled(tmp_path):
    source = write_files(tmp_path / "set", ULTRALYTICS)
    train([source], tmp_path / "run", load_config("detector", None, SMALL_SETTINGS, epochs=1))
    assert "1 images with 1 people" in (tmp_path / "run/MODEL_CARD.md").read_text()
    with pytest.raises(MslgError, match="not a teacher file"):
        train([source], tmp_path / "other", load_config("detector", None, [*SMALL_SETTINGS, "annotations=false"]))

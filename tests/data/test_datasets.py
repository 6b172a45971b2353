import shutil

import pytest

from mslg import MslgError
from mslg.data.dataset import load_dataset
from mslg.evaluation.evaluator import evaluate
from tests.support.tiny import write_image


def get_labels(samples):
    return [(sample.person, sample.camera) for sample in samples]


def test_market_drops_junk_and_keeps_distractors(tmp_path):
    for name in ("-1_c1s1_0.jpg", "0000_c2s1_0.jpg", "0007_c3s1_0.jpg.jpg", "Thumbs.db", "._0007_c1.jpg"):
        write_image(tmp_path / "Market-1501-v15.09.15" / "bounding_box_test" / name)
    assert get_labels(load_dataset(tmp_path).gallery) == [("0", "2"), ("7", "3")]


def test_cvat_market_export_is_read(tmp_path):
    for person_id in range(1, 11):
        for camera in (1, 2):
            write_image(tmp_path / f"bounding_box_default/{person_id}_c{camera}s1_000000_00.jpg", person_id, camera)
    (tmp_path / "images_default.txt").touch()
    dataset = load_dataset(tmp_path)
    assert (dataset.is_auto_split, len(dataset.train), len(dataset.query)) == (True, 16, 4)
    write_image(tmp_path / "query/1.0_c3s1_000000_00.jpg")
    write_image(tmp_path / "bounding_box_Train/11_c1s1_000000_00.jpg")
    dataset = load_dataset(tmp_path)
    assert (get_labels(dataset.train + dataset.query), len(dataset.gallery)) == ([("11", "1"), ("1", "3")], 20)


@pytest.mark.parametrize("copy_name", ["copy.jpg", "copy_c2.jpg"])
def test_query_copied_into_gallery_is_reported_and_does_not_match(tmp_path, copy_name):
    suffix = copy_name.removeprefix("copy")
    # Each person's other image shows the other person, so only a copy could be ranked first.
    for person_id in (0, 1):
        query = write_image(tmp_path / f"query/{person_id}/q{suffix.replace('2', '1')}", person_id)
        other = write_image(tmp_path / f"gallery/{person_id}/g{suffix}", 1 - person_id, 1)
        shutil.copy(query, other.with_name(copy_name))
    assert "2 gallery images are copies of a query" in load_dataset(tmp_path).format_summary()
    assert evaluate(tmp_path).cmc[0] == 0


def test_duke_and_cuhk03_np_layouts_are_parsed(tmp_path):
    write_image(tmp_path / "duke" / "bounding_box_train" / "0005_c2_f0046985.jpg")
    assert get_labels(load_dataset(tmp_path / "duke").train) == [("5", "2")]
    for kind in ("labeled", "detected"):
        write_image(tmp_path / "np" / kind / "bounding_box_train" / "0001_c1_1.png")
    assert get_labels(load_dataset(tmp_path / "np" / "detected").train) == [("1", "1")]
    with pytest.raises(MslgError, match="both CUHK03-NP sets"):
        load_dataset(tmp_path / "np")


def test_msmt17_training_and_test_identities_are_distinct(tmp_path):
    for split, camera in (("train", "01"), ("query", "14"), ("gallery", "07")):
        (tmp_path / f"list_{split}.txt").write_text(f"0000/0000_008_{camera}_0303morning_0019_2.jpg 0\n")
    dataset = load_dataset(tmp_path)
    assert get_labels(dataset.train + dataset.query + dataset.gallery) == [
        ("train0", "01"),
        ("test0", "14"),
        ("test0", "07"),
    ]
    assert dataset.query[0].path == tmp_path / "test/0000/0000_008_14_0303morning_0019_2.jpg"
    assert "overlap" not in dataset.format_summary()


def test_unsplit_directories_get_seeded_split_by_identity(tmp_path):
    for person_id in range(10):
        for image_index in range(2):
            write_image(tmp_path / f"Zoë {person_id}" / f"{image_index}.jpg")
    dataset = load_dataset(tmp_path)
    assert (len(dataset.train), len(dataset.query)) == (16, 4)
    assert not {sample.person for sample in dataset.train} & {sample.person for sample in dataset.query}
    assert dataset == load_dataset(tmp_path)
    assert "no cameras" in dataset.format_summary()


CSV = "path,person,camera,split\na.jpg,ann,1,train\nb.jpg,ann,1,query\nc.jpg,ann,1,gallery\nd.jpg,bo,2,gallery\n"


@pytest.mark.parametrize(
    "text", [CSV, CSV.replace(",", ";"), "\ufeff" + CSV.replace("\n", "\r\n"), CSV.replace(",", ", ") + ",,,\n\n"]
)
def test_csv_dialects_are_parsed_and_problems_reported(tmp_path, text):
    (tmp_path / "set.csv").write_bytes(text.encode())
    dataset = load_dataset(tmp_path / "set.csv")
    assert dataset.train == [(tmp_path / "a.jpg", "ann", "1")]
    assert [" ".join(problem.split()[:5]) for problem in dataset.find_problems()] == [
        "1 people have one image",
        "train and test overlap in",
        "1 queries have no match",
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"My people\n" + CSV.encode(), "first row"),
        (CSV.encode("utf-16"), "UTF-8"),
        (CSV.replace("query", "val").encode(), "line 3"),
        (CSV.replace("bo,", "").encode(), "line 5"),
    ],
)
def test_invalid_csv_error_names_the_cause(tmp_path, content, expected_message):
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(MslgError, match=expected_message):
        load_dataset(tmp_path / "set.csv")


def test_unreadable_files_are_counted_and_named_before_training(market, tmp_path):
    from mslg.training.loop import train
    from tests.support.tiny import make_config

    root = shutil.copytree(market, tmp_path / "data")
    for name in ("0001_c1_cut.jpg", "0002_c1_cut.jpg"):
        (root / "bounding_box_train" / name).write_bytes(b"\xff\xd8")
    with pytest.raises(MslgError, match=r"(?s)2 images.*0001_c1_cut\.jpg.*0002_c1_cut\.jpg"):
        train([root], tmp_path / "run", make_config("holdout=0"))


def test_system_files_are_ignored_symlinks_followed_and_skipped_files_logged(tmp_path, caplog):
    root = tmp_path / "set/train"
    for name in ("ann/1.jpg", "ann/.ipynb_checkpoints/1-checkpoint.jpg", "ann/@eaDir/1.jpg", "@eaDir/1.jpg", "x.jpg"):
        write_image(root / name)
    write_image(tmp_path / "elsewhere/1.jpg")
    (root / "ann/hall").symlink_to(tmp_path / "elsewhere")
    (root / "ann/2.cr2").touch()
    assert get_labels(load_dataset(root.parent).train) == [("ann", ""), ("ann", "hall")]
    assert ("2.cr2" in caplog.text, "x.jpg" in caplog.text, "eaDir" in caplog.text) == (True, True, False)


def test_msmt17_training_split_includes_validation_list(tmp_path):
    for split in ("train", "val", "query", "gallery"):
        (tmp_path / f"list_{split}.txt").write_text(f"0000/0000_008_01_{split}.jpg 0\n")
    assert [sample.path.parts[-3::2] for sample in load_dataset(tmp_path).train] == [
        ("train", "0000_008_01_train.jpg"),
        ("train", "0000_008_01_val.jpg"),
    ]

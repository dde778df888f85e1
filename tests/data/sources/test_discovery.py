"""Discovery reads only paths, so most of these tests use empty files."""

import os
from pathlib import Path

import pytest

from changebridge.data.sources.discovery import find_pool, find_source, match_files
from changebridge.errors import InputError
from tests.builders import create_empty_files, create_empty_pairs

SCENES = [("test", "s3"), ("train", "s0"), ("train", "s1"), ("val", "s2")]


def create_layout(root, *templates, scenes=SCENES):
    return create_empty_files(
        root, *(path.format(split=split, name=name) for split, name in scenes for path in templates)
    )


def list_scenes(source):
    assert source.errors == []
    return [(scene.split, scene.name) for scene in source.scenes]


@pytest.mark.parametrize(
    ("wrapper", "directory_names", "expected_dataset"),
    [
        ("mine", "A B label", "folders"),
        ("LEVIR-CD", "A B label", "LEVIR-CD"),
        ("LEVIR-MCI/images", "A B label", "LEVIR-CC"),
        ("WHU-CD-256", "A B label", "WHU-CD"),
        ("x", "t1 t2 mask", "DSIFN-CD"),
        ("x", "A B OUT", "CDD"),
        ("x", "Image1 Image2 label", "S2Looking"),
        ("x", "time1 time2 label", "folders"),
        ("x", "T1 T2 label", "folders"),
        ("x", "before after masks", "folders"),
        ("x", "Pre Post GT", "folders"),
        ("x", "A B mask", "folders"),
        ("x", "im1 im2 label", "folders"),
        ("a/label", "A B label", "folders"),
    ],
)
def test_find_source_reads_directory_names(tmp_path, wrapper, directory_names, expected_dataset):
    templates = [f"{wrapper}/{{split}}/{name}/{{name}}.png" for name in directory_names.split()]
    source = find_source(create_layout(tmp_path / "root", *templates))
    assert (source.spec.name, list_scenes(source), source.messages) == (expected_dataset, SCENES, [])
    assert [source.scenes[0].files[layer].parent.name for layer in ("pre", "post", "mask")] == directory_names.split()


@pytest.mark.parametrize(
    "templates",
    [
        ("A/{split}/{name}.png", "B/{split}/{name}.png", "label/{split}/{name}.png"),
        ("{split}/{name}/pre.tif", "{split}/{name}/post.tif", "{split}/{name}/mask.png"),
        ("{split}/T1/{name}/2019.tif", "{split}/T2/{name}/2023.tif", "{split}/label/{name}/change.png"),
        (
            "{split}/images/{name}_pre_disaster.png",
            "{split}/images/{name}_post_disaster.png",
            "{split}/targets/{name}_post_disaster_target.png",
        ),
    ],
)
def test_find_source_reads_other_arrangements(tmp_path, templates):
    source = find_source(create_layout(tmp_path, *templates))
    assert list_scenes(source) == SCENES
    expected = [tmp_path / template.format(split="test", name="s3") for template in templates]
    assert [source.scenes[0].files[layer] for layer in ("pre", "post", "mask")] == expected


def test_find_source_includes_subdirectories(tmp_path):
    names = ["1", "a/1", "a/2", "b/1", "north/east/1"]
    assert list_scenes(find_source(create_empty_pairs(tmp_path, *names))) == [(None, name) for name in names]


def test_find_source_joins_the_two_second_archives(tmp_path):
    for directory, name in (("SECOND_train_set", "00003"), ("SECOND_total_test/test", "00004")):
        create_empty_files(
            tmp_path, *(f"{directory}/{layer}/{name}.png" for layer in ("im1", "im2", "label1", "label2"))
        )
    source = find_source(tmp_path)
    assert (source.spec.name, list_scenes(source)) == ("SECOND", [("train", "00003"), ("test", "00004")])


def test_find_source_reads_the_oscd_download(tmp_path):
    images, prefix = "Onera Satellite Change Detection dataset - Images", "Onera Satellite Change Detection dataset -"
    for city, split in {"paris": "Train", "rennes": "Train", "milano": "Test"}.items():
        create_empty_files(tmp_path, f"{prefix} {split} Labels/{city}/cm/{city}-cm.tif")
        for directory in ("imgs_1", "imgs_2", "imgs_1_rect", "imgs_2_rect"):
            create_empty_files(tmp_path, *(f"{images}/{city}/{directory}/B0{band}.tif" for band in range(1, 6)))
    (tmp_path / images / "train.txt").write_text("paris,rennes\n")
    (tmp_path / images / "test.txt").write_text("milano\n")
    source = find_source(tmp_path)
    assert list_scenes(source) == [("test", "milano"), ("train", "paris"), ("train", "rennes")]
    directory = tmp_path / images / "milano/imgs_2_rect"
    assert source.scenes[0].band_files["post"] == tuple(directory / f"B0{band}.tif" for band in (4, 3, 2))


def test_find_source_skips_the_rendered_scenes_of_cdd(tmp_path):
    for directory in ("Model/with_shift", "Real/subset"):
        create_layout(tmp_path / directory, *(f"{{split}}/{layer}/{{name}}.jpg" for layer in ("A", "B", "OUT")))
    source = find_source(tmp_path)
    assert list_scenes(source) == SCENES
    assert all("Real" in scene.files["pre"].parts for scene in source.scenes)


def test_find_source_names_every_skipped_file(tmp_path):
    create_empty_files(create_empty_pairs(tmp_path, "1"), "A/2.xyz", "A/3.xyz", "extra/4.png")
    create_empty_files(tmp_path, "A/._1.png", "A/Thumbs.db", "A/1.png.aux.xml", "__MACOSX/A/1.png")
    assert find_source(tmp_path).messages == [
        f"Skipped 2 file(s) in {tmp_path / 'A'} (not part of a pair): 2.xyz, 3.xyz",
        f"Skipped 1 file(s) in {tmp_path / 'extra'} (not part of a pair): 4.png",
    ]


def test_find_source_ignores_our_outputs_inside_the_source(tmp_path):
    create_empty_pairs(tmp_path, "1")
    create_empty_files(create_empty_pairs(tmp_path / "export", "2"), ".changebridge.json")
    assert list_scenes(find_source(tmp_path)) == [(None, "1")]
    assert list_scenes(find_source(tmp_path / "export")) == [(None, "2")]


@pytest.mark.parametrize(
    ("relative_paths", "message"),
    [
        (["A/1.xyz", "B/1.xyz", "label/1.png"], r"found no pairs.*unsupported formats \(\.xyz\)"),
        (["A/1.png", "B/1.png"], "no label directory.*--pool"),
        (
            [f"{root}/{layer}/1.png" for root in "xy" for layer in ("A", "B", "label")],
            r"more than one dataset \(x/, y/",
        ),
    ],
)
def test_find_source_rejects_directory_without_one_dataset(tmp_path, relative_paths, message):
    with pytest.raises(InputError, match=message):
        find_source(create_empty_files(tmp_path, *relative_paths))


def test_find_source_dataset_overrides_detection(tmp_path):
    assert find_source(create_empty_pairs(tmp_path / "x", "1"), "whu-cd").spec.name == "WHU-CD"
    with pytest.raises(InputError, match="unknown dataset 'WUH'"):
        find_source(tmp_path / "x", "WUH")
    create_empty_files(tmp_path / "y", "images/1_pre_disaster.png", "images/1_post_disaster.png")
    with pytest.raises(InputError, match="SECOND layout"):
        find_source(tmp_path / "y", "SECOND")


@pytest.mark.parametrize("find_scenes", [find_source, find_pool, lambda path: match_files({"pre": path})])
class TestInvalidPaths:
    @pytest.mark.parametrize("links", [{"A/up": ".."}, {"A/up": "../.."}, {"A/b": "../B", "B/a": "../A"}])
    def test_link_loop_is_rejected(self, tmp_path, find_scenes, links):
        create_empty_pairs(tmp_path, "1")
        for link, target in links.items():
            (tmp_path / link).symlink_to(target)
        with pytest.raises(InputError, match=r"\A[^\n]*link loop[^\n]*\Z"):
            find_scenes(tmp_path)

    def test_non_utf8_name_is_rejected(self, tmp_path, find_scenes):
        create_empty_pairs(tmp_path, os.fsdecode(b"M\xfcnchen"))
        with pytest.raises(InputError, match=r"\A[^\n]*M\\xfcnchen.png: the path is not valid UTF-8[^\n]*\Z"):
            find_scenes(tmp_path)


def test_find_source_follows_links_without_a_loop(tmp_path):
    create_empty_pairs(tmp_path / "storage", "1")
    (tmp_path / "source").mkdir()
    (tmp_path / "source/train").symlink_to(tmp_path / "storage")
    assert list_scenes(find_source(tmp_path / "source")) == [("train", "1")]


def test_find_pool_reads_pairs_and_single_images_but_no_labels(tmp_path):
    create_empty_files(create_empty_pairs(tmp_path / "x", "1"), "A/2.png", "loose.jpg", "notes.xyz")
    create_empty_files(tmp_path, "y/before/north/3.tif", "y/after/north/3.tif", "y/masks/north/3.tif")
    source = find_pool(tmp_path)
    actual = {scene.name: sorted(scene.files) for scene in source.scenes}
    assert actual == {"1": ["post", "pre"], "north/3": ["post", "pre"], "2": ["pre"], "loose": ["pre"]}
    assert sorted(Path(message.rpartition(" ")[2]).name for message in source.messages) == [
        "1.png",
        "3.tif",
        "notes.xyz",
    ]

"""The registry of datasets. To support a dataset, add one `DatasetSpec` to `DATASET_SPECS`."""

from dataclasses import dataclass, field

from changebridge.errors import InputError

type Color = tuple[int, int, int]

CAPTIONS_FILENAME = "LevirCCcaptions.json"

# Class 0 means "unchanged", where SECOND gives no class.
SECOND_PALETTE: dict[str, Color] = {
    "unchanged": (255, 255, 255),
    "water": (0, 0, 255),
    "ground": (128, 128, 128),
    "low vegetation": (0, 128, 0),
    "tree": (0, 255, 0),
    "building": (128, 0, 0),
    "sports field": (255, 0, 0),
}


@dataclass(frozen=True)
class FilePatterns:
    """One arrangement of a dataset's files.

    Attributes:
        layers: For each layer, a case-insensitive regular expression for the path without its extension, below any
            wrapping directories. `{split}` matches an optional split directory, `{name}` a scene name that may
            include subdirectories, and `{directory}` a scene name that is one directory. For one file per band,
            a date has the three keys `<date>.red`, `<date>.green` and `<date>.blue`.
        optional_layers: Layers that a copy of the dataset may lack entirely.
        required_filename: A file that must be present for these patterns to be detected.
    """

    layers: dict[str, str]
    optional_layers: tuple[str, ...] = ()
    required_filename: str | None = None


@dataclass(frozen=True)
class DatasetSpec:
    """How to recognize and read a dataset.

    Attributes:
        name: The value of `ingest.dataset`.
        file_patterns: The arrangements that identify this dataset, in order of priority.
        path_pattern: A regular expression. A source in one of the `GENERIC_FILE_PATTERNS` is this dataset if it
            matches one of the source's paths.
        authors: The attribution. Only published datasets have one.
        palette: The name and color of each class in class maps.
        changed_values: Mask values that mean change, in addition to 1 and 255.
        unchanged_values: Mask values that mean no change, where that is not only 0.
        mask_classes: The name and mask value of each class, where the mask is also read as a class map.
    """

    name: str
    file_patterns: tuple[FilePatterns, ...] = ()
    path_pattern: str | None = None
    authors: str | None = None
    palette: dict[str, Color] = field(default_factory=SECOND_PALETTE.copy)
    changed_values: tuple[int, ...] = ()
    unchanged_values: tuple[int, ...] = ()
    mask_classes: dict[str, int] = field(default_factory=dict)


def _build_directory_patterns(prefix: str = "", **directories: str) -> dict[str, str]:
    """Build the patterns of layers that each have a directory, in which files are paired by name."""
    return {layer: f"{prefix}{{split}}(?:{directory})/{{name}}" for layer, directory in directories.items()}


def _build_oscd_patterns(directory_suffix: str) -> FilePatterns:
    layers = {"mask": "(?:[^/]*labels/)?{split}{directory}/(?:cm/)?[^/]+-cm"}
    for date, directory in {"pre": "imgs_1", "post": "imgs_2"}.items():
        for color, band in {"red": "b04", "green": "b03", "blue": "b02"}.items():
            filename = f"{directory}{directory_suffix}/(?:[^/]*_)?{band}"
            layers[f"{date}.{color}"] = "(?:[^/]*images/)?{split}{directory}/" + filename
    return FilePatterns(layers)


_PRE_NAMES = "a|pre|before|(?:t|time|im|img|image)_?1"
_POST_NAMES = "b|post|after|(?:t|time|im|img|image)_?2"
_MASK_NAMES = "labels?|masks?|gt|targets?|(?:change|cd)(?:[_ ]?(?:label|mask|map)s?)?"
# The directories that `export` writes beside A, B and label.
_EXPORTED_LAYERS = {
    "valid": "valid_pixels",
    "built": "built",
    "removed": "removed",
    "pre_classes": "pre_classes",
    "post_classes": "post_classes",
}
LABEL_DIRECTORY_PATTERN = "|".join([_MASK_NAMES, "label[12]", "out", *_EXPORTED_LAYERS.values()])

GENERIC_FILE_PATTERNS = (
    FilePatterns(
        _build_directory_patterns(pre="a", post="b", mask="labels?", **_EXPORTED_LAYERS), ("mask", *_EXPORTED_LAYERS)
    ),
    FilePatterns(_build_directory_patterns(pre=_PRE_NAMES, post=_POST_NAMES, mask=_MASK_NAMES), ("mask",)),
    FilePatterns(
        {
            "pre": f"{{split}}{{directory}}/(?:{_PRE_NAMES})",
            "post": f"{{split}}{{directory}}/(?:{_POST_NAMES})",
            "mask": f"{{split}}{{directory}}/(?:{_MASK_NAMES})",
        }
    ),
)

GENERIC_SPEC = DatasetSpec("folders")

_GOOGLE_EARTH = "on Google Earth imagery"
_LEVIR_CC_LAYERS = _build_directory_patterns("images/", pre="a", post="b", mask="labels?")

# Detection tries the entries in this order.
DATASET_SPECS = (
    DatasetSpec(
        "LEVIR-CC",
        (FilePatterns(_LEVIR_CC_LAYERS, ("mask",), required_filename=CAPTIONS_FILENAME),),
        path_pattern="levir.?(?:cc|mci)[^/]*/",
        authors=f"Liu et al. (2022), {_GOOGLE_EARTH} from LEVIR-CD",
        changed_values=(128, 255),
    ),
    # Selected only by name. Detection gives LEVIR-CC, which reads the same masks as one class.
    DatasetSpec(
        "LEVIR-MCI",
        authors=f"Liu et al. (2024), {_GOOGLE_EARTH} from LEVIR-CD",
        mask_classes={"unchanged": 0, "road": 128, "building": 255},
    ),
    DatasetSpec(
        "WHU-CD",
        (
            FilePatterns(
                {
                    "pre": "2012/whole_image/{split}image/2012_[a-z]+",
                    "post": "2016/whole_image/{split}image/2016_[a-z]+",
                    "mask": "change[_ ]label/{split}change_label",
                }
            ),
            FilePatterns({"pre": "before/before", "post": "after/after", "mask": "change[_ ]label/change_label"}),
        ),
        path_pattern="(?<![a-z])whu",
        authors="Ji, Wei and Lu (2019)",
    ),
    DatasetSpec(
        "S2Looking",
        (
            # label1 outlines the buildings of Image1, and label2 those of Image2.
            FilePatterns(
                _build_directory_patterns(pre="image1", post="image2", mask="label", built="label2", removed="label1"),
                ("built", "removed"),
            ),
        ),
        authors="Shen et al. (2021)",
    ),
    DatasetSpec(
        "SECOND",
        (
            FilePatterns(
                _build_directory_patterns(
                    "(?:second_(?:train_set|total_test)/)*",
                    pre="im1",
                    post="im2",
                    pre_classes="label1",
                    post_classes="label2",
                )
            ),
        ),
        authors="Yang et al.",
    ),
    DatasetSpec(
        "DSIFN-CD",
        (FilePatterns(_build_directory_patterns(pre="t1", post="t2", mask="mask")),),
        path_pattern="dsifn",
        authors=f"Zhang et al. (2020), {_GOOGLE_EARTH}",
    ),
    DatasetSpec(
        "CDD",
        (
            # The full download also has rendered scenes under Model/, in directories of the same names.
            FilePatterns(_build_directory_patterns("real/subset/", pre="a", post="b", mask="out")),
            FilePatterns(_build_directory_patterns(pre="a", post="b", mask="out")),
        ),
        authors=f"Lebedev et al. (2018), {_GOOGLE_EARTH}",
    ),
    DatasetSpec("LEVIR-CD", path_pattern="levir[^/]*/", authors=f"Chen and Shi (2020), {_GOOGLE_EARTH}"),
    DatasetSpec(
        "OSCD",
        (_build_oscd_patterns("_rect"), _build_oscd_patterns("")),
        authors="Daudt et al. (2018), on Sentinel-2 imagery",
        changed_values=(2,),
        unchanged_values=(1,),
    ),
    DatasetSpec(
        "xBD",
        (
            FilePatterns(
                {
                    "pre": "{split}images/{name}_pre_disaster",
                    "post": "{split}images/{name}_post_disaster",
                    "mask": "{split}(?:targets|masks)/{name}_post_disaster(?:_target)?",
                }
            ),
        ),
        authors="Gupta et al. (2019)",
        # Grade 1 is an undamaged building.
        changed_values=(2, 3, 4),
        unchanged_values=(0, 1),
    ),
    GENERIC_SPEC,
)


def get_dataset_spec(name: str) -> DatasetSpec:
    """Return the entry with this case-insensitive name, or raise `InputError`."""
    for spec in DATASET_SPECS:
        if spec.name.lower() == name.lower():
            return spec
    names = ", ".join(spec.name for spec in DATASET_SPECS)
    raise InputError(f"ingest.dataset: unknown dataset {name!r}; expected one of {names}")


def get_authors(dataset: str) -> str | None:
    """Return the authors of a published dataset, or `None` for any other name."""
    return next((spec.authors for spec in DATASET_SPECS if spec.name == dataset), None)


def format_attribution(dataset: str) -> str:
    """Describe the origin and terms of a store's imagery, as far as its directory structure reveals them."""
    authors = get_authors(dataset)
    if authors is None:
        return "The scenes were not recognized as a public dataset, so ask whoever supplied them for the terms."
    return (
        f"The scenes were laid out or named as {dataset}, which is by {authors}. "
        "Treat it as for academic use only, unless its download page says otherwise."
    )

"""The configuration file with which Hugging Face `datasets.load_dataset` opens a store's directory."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import yaml

from changebridge.errors import InputError
from changebridge.utils.outputs import write_output_bytes

CONFIG_FILENAME = ".huggingface.yaml"


def write_huggingface_config(directory: Path, splits: Iterable[str], layer_names: Iterable[str]) -> None:
    """Declare the shards of each split and the type of each member.

    Without it, `datasets` infers the JSON fields from the first five samples, and drops any other field.
    """
    features = [{"name": f"{name}.png", "dtype": "image"} for name in layer_names]
    features.append({"name": "json", "dtype": "json"})
    features += [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
    data_files = [{"split": split, "path": f"{split}-*.tar"} for split in splits]
    config = {"configs": [{"config_name": "default", "data_files": data_files}], "dataset_info": {"features": features}}
    with suppress(InputError):  # A file that the user has edited is kept.
        write_output_bytes(directory / CONFIG_FILENAME, yaml.safe_dump(config, sort_keys=False))

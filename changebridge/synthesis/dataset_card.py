"""The dataset card of a synthetic store."""

import logging
from pathlib import Path

import yaml

from changebridge.data.manifest import FORMAT_VERSION
from changebridge.data.sources.specs import format_attribution
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.utils.outputs import write_output_bytes

logger = logging.getLogger(__name__)

CARD_FILENAME = "README.md"
TEMPLATE = """\
# Synthetic change pairs

{pair_count} before/after pairs of {tile_size} px, made by ChangeBridge's `{method}` method with {control} control.
Labels: {label_types}. They are for training: do not score a detector on them.

## Sources and terms

{sources}

These pairs contain their sources' pixels, so the sources' terms apply to them, and their authors should be cited.

## Loading

From this directory:

```python
from glob import glob

import webdataset

shards = sorted(glob("train-*.tar"))
pairs = webdataset.WebDataset(shards, shardshuffle=False).decode("pil").to_tuple({members})
```

Hugging Face `datasets` loads it with `load_dataset(".")`. Exclude the pixels that are 0 in `valid.png` from losses.

`index.parquet` has a row for each pair, with its provenance. `manifest.json` has each file's checksum.

## Settings

```yaml
{settings}```
"""


def _format_dataset_card(store: Store, real: Store, pool: PairSequence | None) -> str:
    manifest = store.manifest
    sources = [f"- {manifest.real_pairs} labeled training tiles. {format_attribution(real.manifest.dataset)}"]
    if pool:
        # A pool can have another origin than the labeled tiles, even if they were ingested together.
        sources.append(
            f"- A pool of {len(pool)} unlabeled tiles, under its own terms. A pair's JSON says `model_labelled` "
            "where its label holds changes that a model found there."
        )
    members = ["pre.png", "post.png", "mask.png", "json"]
    if "mask" not in store.label_types:
        members.remove("mask.png")
    settings = {"seed": manifest.seed, "synthesis": manifest.settings, "inputs": manifest.inputs}
    return TEMPLATE.format(
        pair_count=manifest.pair_count,
        tile_size=manifest.tile,
        method=manifest.method,
        control=manifest.control,
        label_types=", ".join(store.label_types),
        sources="\n".join(sources),
        members=", ".join(f'"{member}"' for member in members),
        settings=yaml.safe_dump(settings, sort_keys=False),
    )


def write_dataset_card(directory: Path, real: Store, pool: PairSequence | None) -> None:
    """Write README.md in a synthetic store. A card that the user has edited, or an older store's card, is kept.

    Args:
        directory: The synthetic store.
        real: The real store that it was generated from.
        pool: The unlabeled pairs that it was generated from.
    """
    store = Store(directory)
    if store.manifest.format < FORMAT_VERSION:
        return
    try:
        write_output_bytes(directory / CARD_FILENAME, _format_dataset_card(store, real, pool))
    except InputError:
        logger.warning(f"{directory / CARD_FILENAME}: has been edited, so it was not updated")

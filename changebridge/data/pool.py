"""Opens the unlabeled imagery for a generator, and checks it against the held-out splits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from changebridge.data.ingest import LEAK_HINT, should_drop_leaks, write_source
from changebridge.data.leakage.checks import find_store_leaks
from changebridge.data.manifest import MANIFEST_FILENAME
from changebridge.data.sources.discovery import find_pool
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError, raise_if_errors
from changebridge.settings import IngestSettings

logger = logging.getLogger(__name__)


@contextmanager
def open_pool(
    store: Store, pool: str | Path | None, settings: IngestSettings, shared_directory: Path | None = None
) -> Iterator[PairSequence | None]:
    """Yield the pool's pairs, or `None` if there are none.

    Args:
        store: The labeled store.
        pool: A store, a directory of images or one image. By default, the pool that was ingested with `store`.
        settings: Its `leaks` decides whether tiles that overlap held-out ones are dropped or refused.
        shared_directory: Where to write the temporary store of `pool`, if workers on other machines must read it.

    Raises:
        InputError: If `pool` is invalid, has another tile size, or leaks.
    """
    if pool is None:
        yield store.get_split("pool") if store.has_split("pool") else None
        return
    pool_path = Path(pool)
    with TemporaryDirectory(prefix=".pool-", dir=shared_directory) as temporary_directory:
        if (pool_path / MANIFEST_FILENAME).exists():
            pool_store = Store(pool_path)
        else:
            pool_store = _ingest_pool(pool_path, Path(temporary_directory) / "pool", store)
        if pool_store.tile_size != store.tile_size:
            raise InputError(
                f"{pool_path}: tile size is {pool_store.tile_size}, expected {store.tile_size} as in {store.directory}"
            )
        pairs = pool_store.get_split("pool" if pool_store.has_split("pool") else "train")
        yield _remove_leaks(pairs, pool_path, store, settings)


def _ingest_pool(pool: Path, output_directory: Path, store: Store) -> Store:
    """Ingest `pool` with the tile size, date order, bands and value range of `store`."""
    preprocessing = store.manifest.preprocessing
    settings = IngestSettings(
        tile=store.tile_size, swap_dates=store.manifest.settings.get("swap_dates", False), bands=preprocessing.bands
    )
    write_source(find_pool(pool), output_directory, settings, preprocessing=preprocessing)
    return Store(output_directory)


def _remove_leaks(pairs: PairSequence, pool: Path, store: Store, settings: IngestSettings) -> PairSequence | None:
    errors = find_store_leaks(pairs, pool, store)
    if leaks := list(filter(None, errors)):
        if not should_drop_leaks(settings, store.manifest.dataset):
            raise_if_errors([*leaks, LEAK_HINT])
        logger.info(f"Dropped {len(leaks)} pool tile(s) that overlap held-out tiles, including {leaks[0]}")
    rows = pairs.rows[[error is None for error in errors]]
    return PairSequence(pairs.store, rows) if len(rows) else None

"""Generation jobs: small enough to send to a worker with each shard, and loaded once in each process."""

from dataclasses import dataclass
from pathlib import Path
from threading import Condition
from typing import Self

from cachetools import LRUCache, cached

from changebridge.data.pair import PairStream
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.settings import Control, Settings
from changebridge.synthesis.generator import Generator, load_generator, read_generator_config
from changebridge.synthesis.pipeline import SynthesisPipeline
from changebridge.utils.devices import limit_torch_threads, resolve_device, translate_out_of_memory
from changebridge.utils.filesystem import hash_json

pipeline_cache: LRUCache = LRUCache(1)


def hash_inputs(
    training_pairs: PairSequence, pool: PairSequence | None, model_directory: Path | None
) -> dict[str, object]:
    """Return the fingerprint of each input of `generate`, or `None` for an absent one."""
    return {
        "real": training_pairs.fingerprint,
        "pool": pool.fingerprint if pool else None,
        "model": read_generator_config(model_directory).files if model_directory else None,
    }


@dataclass(frozen=True)
class PoolReference:
    """A picklable reference to a pool: one split of a store, without the pairs that were dropped as leaks."""

    store_directory: Path
    split: str
    excluded_keys: frozenset[str]

    @classmethod
    def from_pairs(cls, pool: PairSequence) -> Self:
        split = pool.rows["split"][0]
        excluded_keys = frozenset(pool.store.get_split(split).rows["key"]) - set(pool.rows["key"])
        return cls(pool.store.directory.absolute(), split, excluded_keys)

    def open_pairs(self) -> PairSequence:
        pairs = Store(self.store_directory).get_split(self.split)
        return PairSequence(pairs.store, pairs.rows[~pairs.rows["key"].isin(self.excluded_keys)])


@dataclass(frozen=True)
class GenerationJob:
    """The arguments of a `SynthesisPipeline`, by absolute path. `input_hash` is their hash at the run's start."""

    store_directory: Path
    model_directory: Path | None
    pool: PoolReference | None
    control: Control
    settings: Settings
    input_hash: str
    # Each worker resolves the name, because its devices may differ from those of the submitting process.
    device_name: str | None

    def generate_pairs(self, pair_indices: range, generator: Generator | None = None) -> PairStream:
        """Yield the pairs of `pair_indices`. Without `generator`, each process loads it from `model_directory`."""
        # `synthesis.batch` is part of the cache key, and the worker count is not.
        hint = (
            "rerun with fewer --workers, which keeps the finished shards; if even one worker does not fit, "
            f"lower synthesis.batch from {self.settings.synthesis.batch} and choose a new --out"
        )
        with limit_torch_threads(), translate_out_of_memory("generation", hint):
            yield from _load_pipeline(self, generator).generate_pairs(pair_indices)


@cached(pipeline_cache, key=lambda job, _generator: job, condition=Condition())
def _load_pipeline(job: GenerationJob, generator: Generator | None) -> SynthesisPipeline:
    training_pairs = Store(job.store_directory).get_split("train")
    pool = job.pool.open_pairs() if job.pool else None
    if hash_json(hash_inputs(training_pairs, pool, job.model_directory)) != job.input_hash:
        raise InputError(f"{job.store_directory}: the store, pool or model changed while pairs were being made")
    generator = generator or load_generator(
        job.model_directory, job.settings.method, job.control, resolve_device(job.device_name)
    )
    if generator.bridge and job.settings.synthesis.compile:
        generator.bridge.denoiser.compile()
    return SynthesisPipeline(training_pairs, pool, generator, job.control, job.settings)

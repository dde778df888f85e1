"""The generate stage: writes synthetic pairs to the shards of a store."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from changebridge.bridge.conditioning import CONTROL_SPECS, select_control
from changebridge.data.manifest import Manifest
from changebridge.data.pool import open_pool
from changebridge.data.shards import Shard, count_written_pairs, write_store
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.settings import Control, Settings
from changebridge.settings.generator import validate_pair_count
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.composition.base_pairs import should_cover_pool
from changebridge.synthesis.dataset_card import write_dataset_card
from changebridge.synthesis.generator import Generator, GeneratorConfig, load_generator, read_generator_config
from changebridge.synthesis.jobs import GenerationJob, PoolReference, hash_inputs, pipeline_cache
from changebridge.utils.devices import limit_torch_threads, resolve_device
from changebridge.utils.executors import Executor, map_in_threads
from changebridge.utils.filesystem import hash_json
from changebridge.utils.output_directory import lock_output_directory, validate_output_directory

OUTPUT_TYPE = "synthetic store"
# Version 2 added `generated_boxes`, removed the filter score of fallback pairs, and cycles through the pool.
# Version 3 filters semantic pairs, and shifts the appearance of a pair with nothing added.
# Version 4 constrains drawn roofs. Version 5 pastes neighborhoods. Version 6 adds sensor effects.
ALGORITHM_VERSION = 6
PAIRS_PER_SHARD = 64
# Bounds the run time of the default ratio.
MAX_COVERED_POOL_SIZE = 10_000
# Shard names have six digits.
MAX_SHARD_COUNT = 1_000_000


def iterate_shard_ranges(pair_count: int, real_pair_count: int) -> Iterator[range]:
    """Yield each shard's pair indices. Shards end at multiples of `real_pair_count`, so each ratio is whole shards."""
    for ratio_start in range(0, pair_count, real_pair_count):
        ratio_stop = min(ratio_start + real_pair_count, pair_count)
        for start in range(ratio_start, ratio_stop, PAIRS_PER_SHARD):
            yield range(start, min(start + PAIRS_PER_SHARD, ratio_stop))


def _validate_store_size(pair_count: int, real_pair_count: int) -> None:
    validate_pair_count(pair_count)
    if any(islice(iterate_shard_ranges(pair_count, real_pair_count), MAX_SHARD_COUNT, None)):
        raise InputError(
            f"{pair_count:,} pairs from {real_pair_count} training pairs exceed the limit of {MAX_SHARD_COUNT:,} "
            "shards; lower --count or --ratio"
        )


def _compute_default_count(
    training_pairs: PairSequence, pool: PairSequence | None, generator: Generator, settings: Settings
) -> int:
    """Return the pair count of the largest ratio. The default ratio uses each training and pool pair at least once."""
    covering_ratio = 1
    if pool and should_cover_pool(pool, settings.synthesis, has_labeler=bool(generator.pseudo_labeler)):
        covering_ratio += math.ceil(min(len(pool), MAX_COVERED_POOL_SIZE) / len(training_pairs))
    return max(settings.resolve_ratios(covering_ratio)) * len(training_pairs)


def _resolve_method(requested_method: str, model_directory: Path | None, config: GeneratorConfig | None) -> str:
    """Return the method to run. If `requested_method` uses a bridge, that is the one the model was trained for."""
    method_spec = METHOD_SPECS[requested_method]
    if config is None and (method_spec.uses_bridge or not method_spec.adds_objects):
        raise InputError(f"the {requested_method} method needs --model; make one with `changebridge train`")
    if config is None or not method_spec.uses_bridge:
        return requested_method
    trained_start = config.bridge.start if config.bridge else None
    if method_spec.bridge_start not in (None, trained_start):
        raise InputError(
            f"{model_directory}: was trained for the {config.method} method; train one with --method {requested_method}"
        )
    return config.method


def _resolve_control(real_store: Store, settings: Settings, config: GeneratorConfig | None) -> Control:
    """Return the bridge's control if the method uses a bridge, else the one that the settings and the store select."""
    method_spec = METHOD_SPECS[settings.method]
    if method_spec.uses_bridge and config and config.bridge:
        return select_control(real_store, config.bridge.control)
    control = select_control(real_store, settings.bridge.control)
    if not CONTROL_SPECS[control].is_spatial:
        raise InputError(f"{real_store.directory}: has no masks, so the {settings.method} method has nothing to paste")
    return method_spec.control_fallbacks.get(control, control)  # type: ignore[return-value]


def _build_manifest(
    real_store: Store, control: Control, map_control: Control, settings: Settings, input_hashes: dict[str, Any]
) -> Manifest:
    """Build a synthetic store's manifest, without its checksums. `map_control` is what a text bridge draws."""
    control_spec, manifest = CONTROL_SPECS[map_control], real_store.manifest
    label_types = {control_spec.label_type, CONTROL_SPECS[control].label_type}
    if control_spec.is_spatial:
        label_types |= {"mask"} if control_spec.has_classes else {"mask", "direction"}
    return Manifest(
        kind="synthetic",
        dataset=manifest.dataset,
        tile=manifest.tile,
        labels=[label_type for label_type in manifest.labels if label_type in label_types],
        classes=manifest.classes if control_spec.has_classes else [],
        palette=manifest.palette if control_spec.has_classes else [],
        preprocessing=manifest.preprocessing,
        real_pairs=len(real_store.get_split("train")),
        method=settings.method,
        control=control,
        settings=settings.synthesis.model_dump(mode="json"),
        seed=settings.seed,
        inputs=input_hashes,
    )


def generate(
    store: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    model: str | Path | None = None,
    count: int | None = None,
    pool: str | Path | None = None,
    workers: int | None = None,
    spread: Executor | None = None,
    replace_stale: bool = False,
    device: str | None = None,
) -> Path:
    """Write a store of synthetic pairs. A rerun resumes, repairs or extends it, and never removes a pair.

    Args:
        store: A real store. Only its training split and its pool supply pixels.
        out: The synthetic store's output directory.
        settings: Supplies `method`, `seed`, `ratios` and the `synthesis` section.
        model: A generator from `train`. A method that uses a bridge requires it.
        count: The number of pairs. By default, the largest of `settings.ratios` times the training split's size.
            The default ratio is 3, or as large as is needed to use every pair of the pool.
        pool: A store or directory of unlabeled imagery. By default, the pool ingested with `store`.
        workers: The number of threads that write shards in this process. By default, one for each core.
        spread: An executor that writes the shards instead of those threads, such as a cluster's.
        replace_stale: Replace a store in `out` that was made with other settings or inputs.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        The output directory.

    Raises:
        InputError: A count is out of range, the model does not fit the method or the store, or `out` cannot be used.
    """
    settings = settings or Settings()
    output_directory = Path(out)
    model_directory = Path(model) if model else None
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, found {workers}")
    validate_output_directory(output_directory, OUTPUT_TYPE, inputs=(store, model, pool))
    real_store = Store(store)
    training_pairs = real_store.get_split("train")
    if count is not None:
        _validate_store_size(count, len(training_pairs))

    if model and not METHOD_SPECS[settings.method].is_trainable:
        raise InputError(f"{model}: the {settings.method} method uses no model")
    config = read_generator_config(model_directory) if model_directory else None
    settings = settings.with_overrides({"method": _resolve_method(settings.method, model_directory, config)})
    control = _resolve_control(real_store, settings, config)
    generator = load_generator(model_directory, settings.method, control, resolve_device(device))
    map_control = generator.bridge.control_spec.name if generator.bridge else control
    if config and generator.bridge:
        select_control(real_store, map_control)
        if CONTROL_SPECS[map_control].has_classes and config.classes != real_store.classes:
            raise InputError(f"{model}: was trained on other classes than those of {real_store.directory}")
        generator.bridge.validate_size(real_store.tile_size)
        sampling_steps = generator.bridge.get_sampling_steps(settings.synthesis.sampling_steps)
        settings = settings.with_overrides({"synthesis.sampling_steps": sampling_steps})

    # Workers on other machines can read the output's file system, but not this machine's temporary directory.
    shared_directory = next(filter(Path.exists, output_directory.absolute().parents)) if spread else None
    with open_pool(real_store, Path(pool) if pool else None, settings.ingest, shared_directory) as pool_pairs:
        if not (METHOD_SPECS[settings.method].adds_objects or (pool_pairs and generator.pseudo_labeler)):
            raise InputError(f"the {settings.method} method needs a pool, and a model with a pseudo-labeler")
        pair_count = count or _compute_default_count(training_pairs, pool_pairs, generator, settings)
        _validate_store_size(pair_count, len(training_pairs))
        input_hashes = hash_inputs(training_pairs, pool_pairs, model_directory)
        cache_key = {
            "method": settings.method,
            "control": control,
            "settings": settings.synthesis,
            "seed": settings.seed,
            "inputs": input_hashes,
        }
        manifest = _build_manifest(real_store, control, map_control, settings, input_hashes)
        job = GenerationJob(
            store_directory=real_store.directory.absolute(),
            model_directory=model_directory.absolute() if model_directory else None,
            pool=PoolReference.from_pairs(pool_pairs) if pool_pairs else None,
            control=control,
            settings=settings,
            input_hash=hash_json(input_hashes),
            device_name=device,
        )
        with (
            lock_output_directory(
                output_directory, OUTPUT_TYPE, cache_key, replace_stale, algorithm_version=ALGORITHM_VERSION
            ) as output,
            limit_torch_threads(),
        ):
            pair_count = max(pair_count, count_written_pairs(output_directory))
            # Threads share the loaded generator. An executor's workers load their own, so that no weights are sent.
            generate_pairs = partial(job.generate_pairs, generator=None if spread else generator)
            shard_ranges = iterate_shard_ranges(pair_count, len(training_pairs))
            shards = [
                Shard("train", shard_index, len(pair_indices), partial(generate_pairs, pair_indices))
                for shard_index, pair_indices in enumerate(shard_ranges)
            ]
            executor = spread or partial(map_in_threads, workers=workers)
            try:
                write_store(output, shards, manifest, executor)
            finally:
                pipeline_cache.clear()
            if not output.is_outdated:
                write_dataset_card(output_directory, real_store, pool_pairs)
    return output_directory

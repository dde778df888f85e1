"""The registry of tables. A new table is one entry of `TABLE_SPECS`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cd_eval.experiments import plots, rows
from cd_eval.experiments.profile import Profile
from cd_eval.experiments.rows import Row, RowBuilder, RowMetrics
from cd_eval.experiments.runs import EvaluationProtocol, RunSpec
from changebridge.errors import InputError

BOTH_SPLITS_COLUMNS = ("val_f1", "val_gain", "val_gap_closed", "f1", "gain", "gap_closed")


@dataclass(frozen=True)
class TableSpec:
    """What a table runs and shows.

    Attributes:
        title: The heading.
        description: The paragraph below the heading.
        build_rows: Called for each dataset and detector.
        detectors: The default detectors. `None` is the one in the profile's settings.
        columns: Keys of `formatting.COLUMNS`.
        render_plot: Renders the rows as SVG. It is called only if a row has a gain.
    """

    title: str
    description: str
    build_rows: RowBuilder
    detectors: tuple[str | None, ...] = (None,)
    columns: tuple[str, ...] = ("ratio", "seeds", "val_f1", "f1", "iou", "gain")
    render_plot: Callable[[list[RowMetrics]], str] = plots.plot_gain_by_row


def _create_smdnet_spec(title: str, variants: dict[str, dict[str, Any]]) -> TableSpec:
    return TableSpec(
        title,
        "Real pairs only.",
        partial(rows.build_smdnet_rows, variants=variants),
        detectors=("smdnet",),
        columns=("seeds", "precision", "recall", "f1", "oa", "weights"),
    )


TABLE_SPECS = {
    "changebridge-1": TableSpec(
        "ChangeBridge 1: image quality",
        "Post images against those of the whole dataset's training split. Alignment is the agreement of a pair's label "
        "with a model trained on real pairs only; its value on real validation pairs is the reference. FID is biased "
        "upward on small samples, and KID is not. A method that keeps the pixels of its base pairs scores by how many "
        "scenes they span, so compare only rows with similar use of the pool.",
        rows.build_quality_rows,
        columns=("samples", "on_pool", "fid", "kid", "is", "alignment", "measure", "extractor"),
    ),
    "changebridge-2": TableSpec(
        "ChangeBridge 2: how many synthetic pairs",
        "R is the number of synthetic pairs for each real one.",
        rows.build_ratio_rows,
        detectors=("bit",),
        render_plot=plots.plot_gain_by_ratio,
    ),
    "changebridge-3": TableSpec(
        "ChangeBridge 3: detectors without and with synthetic pairs",
        "Both runs of a detector have the same steps and augmentation. Different detectors may not.",
        rows.build_augmentation_rows,
        detectors=("stanet", "bit", "changestar", "changeformer-b0", "smdnet"),
        columns=("ratio", "steps", "seeds", "val_f1", "f1", "iou", "gain"),
    ),
    "changebridge-4": TableSpec(
        "ChangeBridge 4: adaptation",
        "Trained on synthetic pairs, then fine-tuned on real ones. The baseline has both phases on real pairs.",
        partial(rows.build_method_rows, protocol=EvaluationProtocol.ADAPTATION),
        detectors=("changestar", "smdnet"),
        columns=("ratio", "steps", "seeds", "f1", "gain"),
    ),
    "changebridge-5": TableSpec(
        "ChangeBridge 5: synthetic pairs only",
        "A row with a method sampled no real pair, and no validation selected its weights. Our methods keep the real "
        "changes of their base pairs, unless `synthesis.real_changes` is false. A "
        'section headed "to" is scored on a dataset that neither the generator nor the detector has seen.',
        partial(rows.build_method_rows, protocol=EvaluationProtocol.ZERO_SHOT),
        detectors=("changestar", "smdnet"),
        columns=("saw", "ratio", "steps", "seeds", "f1", "gain"),
    ),
    "smdnet-2": TableSpec(
        "SMDNet II: detectors compared",
        "Real pairs only. Where the steps differ, this does not rank the architectures.",
        rows.build_baseline_rows,
        detectors=(
            "fc-ef",
            "fc-siam-diff",
            "fc-siam-conc",
            "stanet",
            "ifnet",
            "snunet",
            "bit",
            "changeformer-b0",
            "smdnet",
        ),
        columns=("pretrained", "steps", "seeds", "precision", "recall", "f1", "iou", "oa"),
    ),
    "smdnet-3": _create_smdnet_spec("SMDNet III: depth", {f"{count} layers": {"layers": count} for count in (4, 5, 6)}),
    "smdnet-4": _create_smdnet_spec(
        "SMDNet IV: attention", {name: {"attention": name} for name in ("non-local", "axial", "eca", "sa")}
    ),
    "smdnet-5": _create_smdnet_spec(
        "SMDNet V: components",
        {
            "encoder": {"components": "encoder", "attention": "none"},
            "denoiser": {"components": "denoiser"},
            "encoder + denoiser": {"components": "both", "attention": "none"},
            "encoder + attention + denoiser": {"components": "both", "attention": "sa"},
        },
    ),
    "smdnet-6": _create_smdnet_spec(
        "SMDNet VI: diffusion steps", {f"T = {count}": {"timesteps": count} for count in (500, 750, 1000)}
    ),
    "few-labels": TableSpec(
        "Few labels",
        "The generator sees the labeled scenes, and a pool of unlabeled ones. The gap is between the baseline and "
        "the same detector with all labels.",
        rows.build_few_label_rows,
        columns=("pairs", "ratio", "seeds", *BOTH_SPLITS_COLUMNS),
        render_plot=plots.plot_few_label_rows,
    ),
    "pools": TableSpec(
        "Other pools",
        "The same labels with another pool, or with none. The default step count depends on the pool, so each has its "
        "own baseline.",
        rows.build_augmentation_rows,
        columns=("ratio", "on_pool", "steps", "seeds", "val_f1", "val_gain", "f1", "gain"),
    ),
    "methods": TableSpec(
        "Generators compared",
        "Each one's pairs are mixed with the real ones, as `augment` mixes them. `composed` is the bridge's input, "
        "without the bridge.",
        partial(rows.build_method_rows, protocol=EvaluationProtocol.AUGMENTATION),
        columns=("ratio", "on_pool", "seeds", "val_f1", "f1", "iou", "gain"),
    ),
    "ablation": TableSpec(
        "Ablation",
        "Each row adds one stage to the row above it: `pseudo-label` adds the model-labelled pool with no generated "
        "object, `composed` pastes objects, and `bridge` draws those that are not part of a pasted neighborhood.",
        rows.build_ablation_rows,
        columns=("ratio", "steps", "seeds", *BOTH_SPLITS_COLUMNS),
    ),
}


def get_table_spec(name: str) -> TableSpec:
    """Return the registry entry `name`, or raise `InputError`."""
    if name not in TABLE_SPECS:
        raise InputError(f"unknown table {name!r}; choose from {', '.join(TABLE_SPECS)}")
    return TABLE_SPECS[name]


def list_rows(profile: Profile, table_name: str) -> list[Row]:
    """List the rows of one of the profile's tables: first on each training dataset, then on the transfer targets."""
    spec, config = get_table_spec(table_name), profile.tables[table_name]
    if config.methods:
        profile = profile.with_methods(config.methods)
    table_rows: list[Row] = []
    for dataset in config.datasets:
        settings = profile.get_settings(dataset)
        for detector in config.detectors or spec.detectors:
            name = detector or settings.detector.name
            baseline = RunSpec(dataset, EvaluationProtocol.REAL, detector=name, seed=settings.seed)
            table_rows += spec.build_rows(profile, baseline)
    transfer_rows = [
        Row(row.label, replace(row.run, scored_on=target), f"{row.run.dataset} to {target}")
        for row in table_rows
        if row.run.detector and not row.baseline_dataset
        for target in config.transfer_targets.get(row.run.dataset, ())
    ]
    return [
        row if row.baseline_dataset else replace(row, seed_count=config.seeds)
        for row in dict.fromkeys(table_rows + transfer_rows)
    ]


@dataclass(frozen=True)
class RunFilter:
    """Selects the runs that match every field. An empty field matches all runs.

    Attributes:
        datasets: The datasets that the runs train on.
        methods: Their methods or external generators. A baseline's is "real".
        detectors: Their detectors.
        seeds: Their seeds.
    """

    datasets: Collection[str] = ()
    methods: Collection[str] = ()
    detectors: Collection[str] = ()
    seeds: Collection[int] = ()

    def select_runs(self, runs: list[RunSpec]) -> list[RunSpec]:
        """Return the matching `runs`. Raises `InputError` if a value matches none of them."""
        criteria: dict[str, tuple[Collection[Any], Callable[[RunSpec], Any]]] = {
            "dataset": (self.datasets, lambda run: run.dataset),
            "method": (self.methods, lambda run: run.method or EvaluationProtocol.REAL.value),
            "detector": (self.detectors, lambda run: run.detector),
            "seed": (self.seeds, lambda run: run.seed),
        }
        for name, (requested_values, get_value) in criteria.items():
            available_values = [value for value in dict.fromkeys(map(get_value, runs)) if value is not None]
            for value in requested_values:
                if value not in available_values:
                    choices = ", ".join(map(str, available_values)) or "none"
                    raise InputError(f"no selected run has the {name} {value!r}; choose from {choices}")
            runs = [run for run in runs if not requested_values or get_value(run) in requested_values]
        return runs


def list_runs(
    profile: Profile, table_names: Collection[str] = (), run_filter: RunFilter | None = None
) -> list[RunSpec]:
    """List the distinct runs of the named tables, or of all the profile's tables, that pass `run_filter`."""
    for name in table_names:
        if name not in profile.tables:
            raise InputError(f"the profile has no table {name!r}; choose from {', '.join(profile.tables)}")
    runs = []
    for name in profile.tables:
        if name in table_names or not table_names:
            for row in list_rows(profile, name):
                runs += row.list_runs(profile)
    return (run_filter or RunFilter()).select_runs(list(dict.fromkeys(runs)))

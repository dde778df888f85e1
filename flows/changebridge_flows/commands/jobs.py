"""The commands that run every stage, and those that support them."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from changebridge.errors import raise_if_errors
from changebridge_flows.commands.launching import prepare_prefect
from changebridge_flows.commands.options import (
    DEFAULT,
    Configuration,
    Dataset,
    Detector,
    LabeledArea,
    Method,
    Out,
    Pool,
    Ratios,
    ReplaceStale,
    Scheduler,
    Source,
    Workers,
)
from changebridge_flows.validation import validate_executor_options

if TYPE_CHECKING:
    from changebridge.settings import Settings

Port = Annotated[
    int | None,
    Parameter(
        help="Start a server on this port of 127.0.0.1. Default: use PREFECT_API_URL if it is set, otherwise 4200.",
        validator=validators.Number(gte=1, lte=65535),
    ),
]


def _validate_source(source: list[Path], settings: Settings, labeled_area: Path | None) -> None:
    """Check the source's layout and file names. No pixel is read."""
    from changebridge.data.ingest import find_dataset

    raise_if_errors(find_dataset(source, settings.ingest, labeled_area).errors)


def _validate_torch_options(settings: Settings) -> None:
    """Check the device and the detector's name. This imports PyTorch, so it is the last check."""
    from cd_eval.detectors import get_detector_spec
    from changebridge.utils.devices import resolve_device

    resolve_device()
    get_detector_spec(settings.detector.name)


def _run_augment_flow(
    source: list[Path],
    output_directory: Path,
    settings: Settings,
    *,
    replace_stale: bool,
    pool: Path | None = None,
    labeled_area: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> None:
    from changebridge_flows.run_directory import RunDirectory

    # The flow repeats these checks, but only after Prefect's slow start.
    validate_executor_options(workers, scheduler)
    RunDirectory(output_directory).prepare([*source, pool, labeled_area])
    _validate_source(source, settings, labeled_area)
    _validate_torch_options(settings)
    prepare_prefect()
    from changebridge_flows.augment import augment

    result_path = augment(
        source,
        output_directory,
        settings=settings.model_dump(mode="json"),
        pool=pool,
        labeled_area=labeled_area,
        replace_stale=replace_stale,
        workers=workers,
        scheduler=scheduler,
        local_processes=True,
    )
    print(result_path)


def demo(
    *, out: Out = Path("data/runs/demo"), replace_stale: ReplaceStale = False, config: Configuration = DEFAULT
) -> None:
    """Run augment on procedural scenes, with tiny models. Downloads nothing."""
    from changebridge.data.scenes import write_scenes

    settings = replace(config, recipe=config.recipe or "demo").resolve()
    with TemporaryDirectory() as temporary_directory:
        source = write_scenes(Path(temporary_directory, "scenes"), settings.seed)
        _run_augment_flow([source], out, settings, replace_stale=replace_stale)


def augment(
    source: Source,
    /,
    *,
    out: Out,
    ratio: Ratios = None,
    pool: Pool = None,
    labeled_area: LabeledArea = None,
    dataset: Dataset = None,
    method: Method = None,
    detector: Detector = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    replace_stale: ReplaceStale = False,
    config: Configuration = DEFAULT,
) -> None:
    """Run ingest, train, generate, compare and report, and keep the best detector."""
    settings = config.resolve({"ratios": ratio, "ingest.dataset": dataset, "method": method, "detector.name": detector})
    _run_augment_flow(
        source,
        out,
        settings,
        replace_stale=replace_stale,
        pool=pool,
        labeled_area=labeled_area,
        workers=workers,
        scheduler=scheduler,
    )


def scenes(
    *,
    out: Out,
    seed: Annotated[int, Parameter(help="The seed of the scenes.", validator=validators.Number(gte=0))] = 0,
    replace_stale: ReplaceStale = False,
) -> None:
    """Write the demo's procedural scenes as A/B/label directories."""
    from changebridge.data.scenes import write_scenes

    write_scenes(out, seed, replace_stale=replace_stale)


def serve(*, port: Port = None) -> None:
    """Serve the augment-* deployments on your Prefect server, or on a local one."""
    from changebridge_flows.serving import serve

    serve(port)


COMMANDS = (demo, augment, scenes, serve)

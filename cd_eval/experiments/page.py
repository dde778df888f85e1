"""The Markdown page of a profile: a summary, the contents, the tables that were run, and the published figures."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from cd_eval.experiments import formatting
from cd_eval.experiments.aggregation import STATUS_NOT_RUN
from cd_eval.experiments.manifest import ExperimentManifest
from cd_eval.experiments.published import format_published_note, list_published_rows
from cd_eval.experiments.records import RunRecord
from cd_eval.experiments.rows import RowMetrics
from cd_eval.experiments.runs import StoreSpec
from cd_eval.experiments.table_specs import get_table_spec
from cd_eval.verdict import SPLIT_NAMES

# The summary quotes the gains of the first of these tables that has any.
HEADLINE_TABLES = ("few-labels", "ablation", "methods", "changebridge-3", "changebridge-2")
PUBLISHED_TITLE = "Published figures"


def _format_cost(manifest: ExperimentManifest, records: Collection[RunRecord]) -> str:
    completeness = f"{len(records)} of {len(manifest.settings_hashes)} runs are recorded."
    if not records:
        return completeness
    minutes = sum(record.time.cpu_seconds for record in records) / 60
    machines = {record.hardware for record in records}
    descriptions = {machine.gpu or f"{machine.threads} thread(s) of {machine.cpu}" for machine in machines}
    hardware = " and ".join(sorted(descriptions))
    duration = f"{minutes:.0f} CPU minutes, not counting generators or detectors that were already trained"
    return f"{completeness} They took {duration}, on {hardware}."


def _format_release_caveats(generated_records: Collection[RunRecord]) -> Iterator[str]:
    """Name the runs from another minor release than the latest run's, which can change the generated pairs."""
    names_by_version: dict[str, list[str]] = defaultdict(list)
    for record in sorted(generated_records, key=lambda record: record.time.finished, reverse=True):
        names_by_version[".".join(record.code.version.split(".")[:2])].append(record.name)
    for version in list(names_by_version)[1:]:
        names, latest_version = ", ".join(sorted(names_by_version[version])), next(iter(names_by_version))
        yield f"These runs are from release {version}, whose pairs can differ from those of {latest_version}: {names}."


def _list_caveats(records: Collection[RunRecord]) -> list[str]:
    caveats = []
    # A deleted store or detector is rebuilt when needed, and on other hardware its bytes differ.
    hashes: dict[tuple[str, int], set[str]] = defaultdict(set)
    for record in records:
        if record.synthetic:
            store = StoreSpec(record.run.dataset, record.run.method, record.generator_seed)
            hashes[store.name, record.synthetic.pairs].add(record.synthetic.fingerprint)
        if record.detector:
            hashes[record.run.training_run.name, 0].add(record.detector.sha256)
    if names := sorted({name for (name, _), versions in hashes.items() if len(versions) > 1}):
        caveats.append(f"These were built more than once, and their runs used different bytes: {', '.join(names)}.")
    if any(record.generator_seed not in (None, record.run.seed) for record in records):
        caveats.append("The seeds of a row share one generator, so the intervals omit the variance between generators.")
    caveats += _format_release_caveats([record for record in records if record.generator_seed is not None])
    return [formatting.escape_markdown(caveat) for caveat in caveats]


def _format_headline(row: RowMetrics) -> str:
    label = row["row"] if ": " in row["row"] else f"{row['dataset']}: {row['row']}"
    f1, gain, gap_closed = (formatting.format_measured_value(row, name) for name in ("f1", "gain", "gap_closed"))
    seeds = "1 seed" if row["gain_seeds"] == 1 else f"{row['gain_seeds']} seeds"
    gap = f", which closes {gap_closed} of the gap to all labels" if gap_closed else ""
    scores = f"{SPLIT_NAMES[row['split']]} F1 {f1}, a gain of {gain} over {seeds}{gap}"
    return f"- **{formatting.escape_markdown(label)}**: {scores}."


def _format_headlines(tables: Mapping[str, list[RowMetrics]]) -> str:
    for name in HEADLINE_TABLES:
        if rows := [row for row in tables.get(name, ()) if "gain" in row]:
            return "\n".join(map(_format_headline, rows))
    return ""


def _format_link(title: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[{title}](#{anchor})"


def _format_published_tables(table_names: Collection[str]) -> list[str]:
    paragraphs = []
    for name in table_names:
        if note := format_published_note(name):
            sections = formatting.build_published_sections(list_published_rows(name))
            paragraphs += [
                f"### {get_table_spec(name).title}, as published",
                note,
                formatting.format_markdown(sections),
            ]
    return paragraphs


def format_table(name: str, rows: list[RowMetrics]) -> str:
    """Format the rows of the table `name` that were run."""
    sections = formatting.build_sections(get_table_spec(name), rows)
    return formatting.format_markdown(sections) or "No run of this table is recorded."


def format_page(
    profile_name: str,
    manifest: ExperimentManifest,
    records: Collection[RunRecord],
    tables: Mapping[str, list[RowMetrics]],
) -> str:
    """Format the page. `tables` has, by table name, the result of `aggregate_table`."""
    contents, body, missing_titles = [], [], []
    for name, rows in tables.items():
        spec, run_count = get_table_spec(name), sum(row["status"] != STATUS_NOT_RUN for row in rows)
        if not run_count:
            missing_titles.append(spec.title)
            continue
        contents.append(f"- {_format_link(spec.title)}: {run_count} of {len(rows)} rows")
        body += [f"## {spec.title}", spec.description, format_table(name, rows)]
        if any("gain" in row for row in rows):
            body.append(f"![{spec.title}](tables/{name}.svg)")
    if published_tables := _format_published_tables(tables):
        contents.append(f"- {_format_link(PUBLISHED_TITLE)}")
        body += [f"## {PUBLISHED_TITLE}", "These are the papers' values. None was measured here.", *published_tables]
    paragraphs = [
        f"# Tables of the `{profile_name}` profile",
        "## Summary",
        _format_headlines(tables),
        formatting.escape_markdown(manifest.description),
        _format_cost(manifest, records),
        *_list_caveats(records),
        formatting.LEGEND,
        "`changebridge tables` writes this page, and `tables/`, from `records/`.",
        "## Contents",
        "\n".join(contents),
        f"Not run: {'; '.join(missing_titles)}." if missing_titles else "",
        *body,
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"

"""The suggest stage: ranks the tiles of the pool by how much labeling them would add to the training split.

It is greedy facility location in feature space. Each selected tile most reduces the pool's total distance to its
nearest labeled tile, so an isolated outlier gains little. A tile counts in proportion to its estimated change.
"""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely
import torch
from rasterio import Affine, warp
from rasterio.crs import CRS

from changebridge.data.pair import DATES, Layers, Pair, get_valid_mask
from changebridge.data.pool import open_pool
from changebridge.data.raster.vector_writing import is_vector_path, list_sidecar_paths, write_vector_file
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.settings import PseudoLabelerSettings, Settings
from changebridge.synthesis.composition.image_ops import compute_gradient_magnitude
from changebridge.synthesis.pseudo_labeler.foundation import FoundationEncoder
from changebridge.synthesis.pseudo_labeler.self_training import select_training_pool
from changebridge.utils.devices import limit_torch_threads, resolve_device
from changebridge.utils.executors import map_in_threads
from changebridge.utils.outputs import validate_output_file, write_output_bytes

logger = logging.getLogger(__name__)

# Larger sets are subsampled evenly. The distance matrix has `MAX_CANDIDATE_COUNT` x `MAX_DEMAND_COUNT` entries.
MAX_CANDIDATE_COUNT = 20_000
MAX_DEMAND_COUNT = 4000
MAX_PROBE_TILES = 128
# The ridge penalty of the change probe, relative to the mean variance of a feature.
PROBE_PENALTY = 0.1
# The weight of a tile with no estimated change, where the mean estimate has weight 1.
UNCHANGED_WEIGHT = 0.1
COLOR_GRID_SIZE = 16
WINDOW_COLUMNS = ["key", "scene", "top", "left", "height", "width"]

# Maps pairs to the features of each, (2, C, G, G) float32, pre first.
FeatureExtractor = Callable[[PairSequence], Iterator[np.ndarray]]


def _resize_to_grid(values: np.ndarray, grid_size: int) -> np.ndarray:
    return cv2.resize(values.astype(np.float32), (grid_size, grid_size), interpolation=cv2.INTER_AREA)


def _extract_color_features(layers: Layers) -> np.ndarray:
    """Return each cell's mean and deviation of color, and its mean gradient, (2, 7, G, G) float32."""
    features = []
    for date in DATES:
        image = layers[date].astype(np.float32)
        mean = _resize_to_grid(image, COLOR_GRID_SIZE)
        deviation = np.sqrt((_resize_to_grid(image**2, COLOR_GRID_SIZE) - mean**2).clip(0))
        gradient = _resize_to_grid(compute_gradient_magnitude(layers[date]), COLOR_GRID_SIZE)
        features.append(np.dstack([mean, 2 * deviation, gradient / 2]).transpose(2, 0, 1))
    return np.stack(features) / 255


def _create_feature_extractor(settings: PseudoLabelerSettings, device: torch.device) -> FeatureExtractor:
    """Use the foundation model if the pool labeler would, and else color statistics, which need no download."""
    encoder = None
    if settings.foundation and settings.backbone and settings.pretrained:
        encoder = FoundationEncoder(settings.foundation, pretrained=True).to(device)
    extract = encoder.extract_features if encoder else _extract_color_features

    def iterate_features(pairs: PairSequence) -> Iterator[np.ndarray]:
        # Dense features are large, so only a set that the pool labeler would also cache is cached.
        if encoder and len(select_training_pool(pairs)) == len(pairs):
            yield from (features.astype(np.float32) for features in encoder.extract_features_cached(pairs))
            return

        def extract_pair(index: int) -> np.ndarray:
            layers = pairs[index].layers
            return extract({"post": layers["pre"]} | layers).astype(np.float32)

        with limit_torch_threads():
            yield from map_in_threads(extract_pair, range(len(pairs)), "extracting features")

    return iterate_features


def _compute_differences(features: np.ndarray) -> np.ndarray:
    """Map (2, C, G, G) features to each cell's absolute difference between the dates, (G * G, C)."""
    return np.abs(features[0] - features[1]).reshape(features.shape[1], -1).T


def _fit_change_probe(pairs: PairSequence, iterate_features: FeatureExtractor) -> tuple[np.ndarray, float]:
    """Fit a ridge regression from a cell's feature difference to its changed fraction. Return weights and bias."""
    inputs, targets = [], []
    for pair, features in zip(pairs, iterate_features(pairs), strict=True):
        is_valid = _resize_to_grid(get_valid_mask(pair.layers), features.shape[-1]).ravel() > 0.5
        inputs.append(_compute_differences(features)[is_valid])
        targets.append(_resize_to_grid(pair.layers["mask"], features.shape[-1]).ravel()[is_valid])
    x, y = np.concatenate(inputs), np.concatenate(targets)
    if len(x) == 0:
        return np.zeros(x.shape[1], np.float32), 0.0
    x_mean = x.mean(axis=0)
    x -= x_mean
    covariance = x.T @ x
    penalty = PROBE_PENALTY * covariance.diagonal().mean() + 1e-6
    weights = np.linalg.solve(covariance + penalty * np.eye(len(covariance)), x.T @ y).astype(np.float32)
    return weights, float(y.mean() - x_mean @ weights)


def _describe_tiles(
    pairs: PairSequence, iterate_features: FeatureExtractor, probe: tuple[np.ndarray, float] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each tile's descriptor, (N, D); its valid fraction, (N,); and its estimated changed fraction, or NaN."""
    descriptors, valid_fractions, change_fractions = [], [], []
    for pair, features in zip(pairs, iterate_features(pairs), strict=True):
        cell_weights = _resize_to_grid(get_valid_mask(pair.layers), features.shape[-1]).ravel()
        valid_fractions.append(cell_weights.mean())
        cell_weights /= max(cell_weights.sum(), 1e-6)
        date_means = features.reshape(*features.shape[:2], -1) @ cell_weights
        descriptors.append(date_means.ravel() if probe else date_means.mean(axis=0))
        if probe:
            change_fractions.append((_compute_differences(features) @ probe[0] + probe[1]).clip(0, 1) @ cell_weights)
        else:
            change_fractions.append(np.nan)
    return np.stack(descriptors), np.array(valid_fractions), np.array(change_fractions, float)


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return torch.cdist(torch.from_numpy(first), torch.from_numpy(second)).numpy()


def select_representatives(
    candidates: np.ndarray, labeled: np.ndarray, weights: np.ndarray, count: int
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Greedily select the candidates that most reduce the weighted distance of all to their nearest labeled point.

    Args:
        candidates: (N, D) float32.
        labeled: (M, D) float32.
        weights: Each candidate's weight in the total distance, (N,), nonnegative.
        count: At most N.

    Returns:
        The indices in order of selection; the distance of each to its nearest labeled point, relative to the median
        of all candidates; and the fraction of the initial total distance that each removes.
    """
    center = candidates.mean(axis=0)
    candidates, labeled = candidates - center, labeled - center
    initial_distances = _compute_distances(candidates, labeled).min(axis=1)
    demand = slice(None, None, -(-len(candidates) // MAX_DEMAND_COUNT))
    distances = _compute_distances(candidates, candidates[demand])
    nearest_distances, weights = initial_distances[demand], weights[demand].astype(np.float32)
    total_distance = max(float(nearest_distances @ weights), 1e-12)
    # A candidate's gain never rises, so only the one with the highest upper bound needs an update.
    gains = np.full(len(candidates), np.inf)
    indices: list[int] = []
    selected_gains = []
    while len(indices) < count:
        index = int(gains.argmax())
        gains[index] = (nearest_distances - distances[index]).clip(0) @ weights
        if gains.argmax() == index:
            indices.append(index)
            selected_gains.append(gains[index] / total_distance)
            nearest_distances = np.minimum(nearest_distances, distances[index])
            gains[index] = -np.inf
    relative_distances = initial_distances[indices] / max(float(np.median(initial_distances)), 1e-12)
    return indices, relative_distances.astype(float), np.array(selected_gains)


def _validate_output(path: Path) -> None:
    if path.suffix.lower() != ".csv" and not is_vector_path(path):
        raise InputError(f"{path}: name a .csv, .gpkg, .geojson or .shp file")
    for output_path in [path, *(list_sidecar_paths(path) if is_vector_path(path) else ())]:
        validate_output_file(output_path)


def _validate_georeferencing(path: Path, pairs: PairSequence) -> None:
    for pair in PairSequence(pairs.store, pairs.rows.drop_duplicates("scene")):
        crs = pair.metadata.get("crs") and CRS.from_string(pair.metadata["crs"])
        if not (crs and (crs.is_projected or crs.is_geographic)):
            raise InputError(f"{path}: polygons need a CRS, and {pair.metadata['scene']} has none; name a .csv file")


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table`. A name that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    names = {column: table[column].str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True) for column in ("key", "scene")}
    write_output_bytes(path, table.assign(**names).to_csv(index=False, lineterminator="\n"))


def _write_outlines(path: Path, table: pd.DataFrame, pairs: list[Pair]) -> None:
    """Write the outline of each tile, in the tiles' CRS, or in WGS 84 if they have several."""
    crs_names = {pair.metadata["crs"] for pair in pairs}
    crs = CRS.from_string(crs_names.pop() if len(crs_names) == 1 else "EPSG:4326")
    polygons = []
    for pair in pairs:
        height, width = pair.metadata["height"], pair.metadata["width"]
        corners = np.array([0, 0, width, width]), np.array([0, height, height, 0])
        x, y = Affine(*pair.metadata["transform"]) * corners
        polygons.append(shapely.Polygon(np.column_stack(warp.transform(pair.metadata["crs"], crs, x, y))))
    write_vector_file(path, "tiles", np.array(polygons), {name: table[name].to_numpy() for name in table}, crs)


def suggest(
    store: str | Path,
    settings: Settings | None = None,
    *,
    count: int = 16,
    pool: str | Path | None = None,
    out: str | Path | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """List the tiles of the pool that are most worth labeling next. A shorter list is the start of a longer one.

    Args:
        store: A real store. Its training split is what is already labeled.
        settings: `scout.foundation` supplies the features. If it or `scout.backbone` is null, or `scout.pretrained`
            is false, they are color statistics, and nothing is downloaded.
        count: The number of tiles.
        pool: A store or directory of unlabeled imagery. By default, the pool ingested with `store`.
        out: A new .csv file for the table; or a .gpkg, .geojson or .shp file for the outlines of georeferenced tiles.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        One row for each tile, best first: `rank`, `key`, `scene`, the window `top`, `left`, `height` and `width`,
        `distance` to the nearest labeled tile relative to the pool's median, estimated fraction of `change`, and
        `gain`, the fraction of the pool's total distance that labeling it removes.

    Raises:
        InputError: There is no pool, `count` is out of range, or `out` cannot be used.
    """
    settings = settings or Settings()
    output_path = Path(out) if out else None
    if output_path:
        _validate_output(output_path)
    real_store = Store(store)
    training_pairs = real_store.get_split("train").select_evenly(MAX_DEMAND_COUNT)
    with open_pool(real_store, pool, settings.ingest) as pool_pairs:
        if pool_pairs is None:
            raise InputError(f"{store}: has no pool to select tiles from; pass --pool, here or to ingest")
        candidates = pool_pairs.select_evenly(MAX_CANDIDATE_COUNT)
        if not 1 <= count <= len(candidates):
            raise InputError(f"count must be at least 1 and at most {len(candidates):,} for this pool, found {count:,}")
        if len(candidates) < len(pool_pairs):
            logger.info(f"Ranking {len(candidates):,} evenly spaced tiles of the pool's {len(pool_pairs):,}")
        if output_path and is_vector_path(output_path):
            _validate_georeferencing(output_path, candidates)

        iterate_features = _create_feature_extractor(settings.scout, resolve_device(device))
        probe = None
        if "mask" in real_store.label_types and all("post" in pair.layers for pair in candidates):
            probe = _fit_change_probe(training_pairs.select_evenly(MAX_PROBE_TILES), iterate_features)
        labeled_descriptors, _, _ = _describe_tiles(training_pairs, iterate_features, probe)
        descriptors, weights, change_fractions = _describe_tiles(candidates, iterate_features, probe)
        if probe:
            weights = weights * (UNCHANGED_WEIGHT + change_fractions / max(change_fractions.mean(), 1e-6))
        indices, distances, gains = select_representatives(descriptors, labeled_descriptors, weights, count)

        table = candidates.rows.loc[indices, WINDOW_COLUMNS].reset_index(drop=True)
        table.insert(0, "rank", range(1, count + 1))
        table = table.assign(
            distance=distances.round(2), change=change_fractions[indices].round(3), gain=gains.round(4)
        )
        if output_path and is_vector_path(output_path):
            _write_outlines(output_path, table, [candidates[index] for index in indices])
        elif output_path:
            _write_csv(output_path, table)
    return table

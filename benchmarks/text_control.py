"""Usage: python benchmarks/text_control.py STORE [MODEL]

Without MODEL, fits a caption model to the training split of a store with masks and captions, and measures whether
the arrangements that it samples for the validation captions agree with them. It needs no trained network.

With MODEL, a cross-attention text bridge, generates each validation pair twice with one seed: from its own caption,
and from a shuffled one.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import stats

from changebridge.bridge.conditioning import ADDED
from changebridge.bridge.model import Bridge
from changebridge.data.pair import Pair
from changebridge.data.store import Store
from changebridge.nn.clip import ClipEncoder
from changebridge.synthesis.bridge_inputs import build_text_inputs
from changebridge.synthesis.caption_model import fit_caption_model
from changebridge.synthesis.composition.object_classes import (
    ARRANGEMENT_CANDIDATE_COUNT,
    build_control_bank,
    compute_edge_energy,
    extract_arrangement,
    select_footprints,
)
from changebridge.synthesis.generator import load_bridge, read_generator_config
from changebridge.utils.devices import resolve_device

BUILDING_PATTERN = re.compile(r"\b(house|building|villa|residence|bungalow|mansion|construction|structure)s?\b")
ROAD_PATTERN = re.compile(r"\b(road|path|street|crossroad)s?\b")
ADDITION_PATTERN = re.compile(r"\b(built|constructed|erected|appears?)\b")
VEGETATION_PATTERN = re.compile(r"\b(trees?|plants|vegetation|forest|woods|bushes)\b")
# By word: the (row, column) axis, the sign of the offset from the center, and the words that make a caption ambiguous.
POSITIONS = {
    "left": (1, -1, "right"),
    "right": (1, 1, "left"),
    "top": (0, -1, "bottom|lower|below"),
    "bottom": (0, 1, "top|upper|above"),
}
# LEVIR-CC gives these five captions to every unchanged pair. A sample of changed pairs has none of them.
NO_CHANGE_CAPTIONS = (
    "there is no difference .",
    "the two scenes seem identical .",
    "the scene is the same as before .",
    "no change has occurred .",
    "almost nothing has changed .",
)


def check_arrangement(caption: str, arrangement: np.ndarray, class_ids: dict[str, int]) -> dict[str, bool]:
    """Return, for each check that applies to `caption`, whether `arrangement`, (2, H, W) uint8, passes it."""
    if caption in NO_CHANGE_CAPTIONS:
        return {"No difference: no object": not arrangement.any()}
    results = {}
    names_buildings, names_roads = BUILDING_PATTERN.search(caption), ROAD_PATTERN.search(caption)
    has_new_building = bool((arrangement[1] == class_ids.get("building", ADDED)).any())
    if names_buildings and ADDITION_PATTERN.search(caption):
        results["Houses are built: a new building"] = has_new_building
    if names_roads and not names_buildings and ADDITION_PATTERN.search(caption) and "road" in class_ids:
        results["Only a road is built: a new road"] = bool((arrangement[1] == class_ids["road"]).any())
        results["Only a road is built: no new building"] = not has_new_building
    if not (names_buildings or names_roads):
        if VEGETATION_PATTERN.search(caption):
            results["Only vegetation changes: no new building"] = not has_new_building
        return results
    pixels = np.argwhere(arrangement.any(axis=0))
    for word, (axis, sign, opposites) in POSITIONS.items():
        if re.search(rf"\b{word}\b", caption) and not re.search(rf"\b({opposites})\b", caption):
            offset = pixels[:, axis].mean() - (arrangement.shape[1] - 1) / 2 if len(pixels) else 0
            results[f"{'Left or right' if axis else 'Top or bottom'}: the centroid is in that half"] = offset * sign > 0
    return results


def measure_caption_model(store: Store) -> None:
    has_classes = "classes" in store.label_types
    class_ids = {name: class_id for class_id, name in enumerate(store.classes)}
    training_pairs = store.get_split("train")
    caption_model = fit_caption_model(training_pairs, build_control_bank(training_pairs, has_classes))
    pairs = list(store.get_split("val"))
    all_captions = [caption for pair in pairs for caption in pair.metadata["captions"]]
    rng = np.random.default_rng(0)
    results: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    changed_fractions = defaultdict(list)
    for index, pair in enumerate(pairs):
        costs = compute_edge_energy(pair.layers["pre"])
        real_arrangement = extract_arrangement(pair.layers, has_classes)
        for caption in [*pair.metadata["captions"], *(NO_CHANGE_CAPTIONS if index == 0 else ())]:
            arrangements = {"real": real_arrangement} if caption in pair.metadata["captions"] else {}
            for name, prompt in {"own": caption, "shuffled": all_captions[rng.integers(len(all_captions))]}.items():
                candidates = caption_model.sample_arrangements(prompt, ARRANGEMENT_CANDIDATE_COUNT, rng)
                arrangements[name] = candidates[select_footprints([each.any(axis=0) for each in candidates], costs)]
            for name, arrangement in arrangements.items():
                changed_fractions[name].append(arrangement.any(axis=0).mean())
                for check, is_passed in check_arrangement(caption, arrangement, class_ids).items():
                    results[check][name].append(is_passed)
    print("| Check | Captions | Own caption | Shuffled caption | Real label |\n|---|---|---|---|---|")
    for check, passes in sorted(results.items()):
        rates = [f"{np.mean(passes[name]):.0%}" if passes[name] else "" for name in ("own", "shuffled", "real")]
        print(f"| {check} | {len(passes['own'])} | {' | '.join(rates)} |")
    print("Mean changed area:", *(f"{name} {np.mean(values):.1%}" for name, values in changed_fractions.items()))


def generate_images(bridge: Bridge, pairs: list[Pair], controls: np.ndarray) -> np.ndarray:
    """Generate each pair's post image from its caption embedding in `controls`. Returns (N, H, W, 3) uint8."""
    images = []
    for seed, (pair, control) in enumerate(zip(pairs, controls, strict=True)):
        images.append(bridge.sample_images([build_text_inputs(pair.layers, control)], [seed], None, 0.0))
    return np.concatenate(images)


def format_difference(scores: dict[str, np.ndarray]) -> str:
    differences = scores["own caption"] - scores["shuffled"]
    return f"{differences.mean():+.4f} (standard error {stats.sem(differences):.4f})"


def measure_text_bridge(store: Path, model: Path) -> None:
    bridge = load_bridge(model, read_generator_config(model), resolve_device())
    clip = ClipEncoder(bridge.settings.text_encoder, bridge.device)
    pairs = list(Store(store).get_split("val"))
    captions = [pair.metadata["captions"][0] for pair in pairs]
    controls = clip.encode_text(captions, bridge.conditioning.text_token_count)
    post_images = np.stack([pair.layers["post"] for pair in pairs])
    images_by_name = {
        "real post image": post_images,
        "pre image, unchanged": np.stack([pair.layers["pre"] for pair in pairs]),
        "own caption": generate_images(bridge, pairs, controls),
        "shuffled": generate_images(bridge, pairs, np.random.default_rng(0).permutation(controls)),
    }
    caption_embeddings = clip.encode_text(captions)
    errors, cosines = {}, {}
    print(f"| {len(pairs)} pairs | Mean absolute error | CLIP cosine with the true caption |")
    for name, images in images_by_name.items():
        errors[name] = np.abs(images.astype(np.int16) - post_images).mean(axis=(1, 2, 3))
        cosines[name] = (clip.encode_images(list(images)) * caption_embeddings).sum(axis=1)
        print(f"| {name} | {errors[name].mean():.2f} | {cosines[name].mean():.4f} |")
    print(f"| own - shuffled | {format_difference(errors)} | {format_difference(cosines)} |")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure_caption_model(Store(sys.argv[1]))
    else:
        measure_text_bridge(*map(Path, sys.argv[1:]))

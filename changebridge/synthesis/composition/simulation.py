"""The filled prior of `simulate`, and its postprocessing. Array types are those of `image_ops`.

Unlike `generate`, it applies no color or sensor augmentation.
"""

from functools import partial

import cv2
import numpy as np

from changebridge.bridge.model import BridgeInputs
from changebridge.data.pair import Layers
from changebridge.synthesis.composition.flat_roofs import add_flat_roofs
from changebridge.synthesis.composition.footprints import (
    build_filled_inputs,
    compute_inpaint_mask,
    get_object_map,
    paint_footprints,
    sample_shadow,
)
from changebridge.synthesis.composition.ground_texture import cover_with_ground
from changebridge.synthesis.composition.instances import InstanceBank
from changebridge.synthesis.composition.land_cover import is_land_cover, mark_building_classes, paint_land_cover
from changebridge.synthesis.composition.roof_constraints import constrain_roofs
from changebridge.synthesis.composition.seams import blend_seams

LOG_EXPOSURE_RANGE = (-0.1, 0.4)
# In 8-bit levels. A brighter roof would saturate on its sunlit side.
MAX_MEAN_ROOF_LEVEL = 210
# The `large_roof_detail` of `constrain_roofs`. Higher values leave ridge artifacts on large roofs.
SIMULATED_ROOF_DETAIL = 0.07
# A land-cover bridge is trained on priors without texture or shadows, so its output is blended with this prior.
LAND_COVER_OUTPUT_WEIGHT = 0.3


def _sample_real_color(
    class_id: int, instance_bank: InstanceBank, rng: np.random.Generator, exposure: float
) -> np.ndarray:
    """Sample an instance's mean color, (3,). A roof's is scaled by `exposure`, and is neither green nor purple."""
    color = instance_bank.compute_mean_color(instance_bank.sample_instance(class_id, rng))
    if class_id not in instance_bank.raised_classes:
        return color
    red, green, blue = color
    color = np.array([red, np.clip(green, min(red, blue), (red + blue) / 2), blue])
    return color * min(exposure, MAX_MEAN_ROOF_LEVEL / max(color.max(), 1))


class FilledPriorSimulation:
    """Builds the inputs of a bridge with the filled prior, and postprocesses its outputs.

    Args:
        instance_bank: The generator's bank.
        class_names: The names of its class IDs, if it is semantic.
    """

    def __init__(self, instance_bank: InstanceBank, class_names: list[str]) -> None:
        self._is_land_cover = is_land_cover(instance_bank)
        self._instance_bank = (
            mark_building_classes(instance_bank, class_names) if self._is_land_cover else instance_bank
        )

    def _get_object_map(self, control_map: np.ndarray) -> np.ndarray:
        """Return `control_map` without its removals and its land cover, which are ground."""
        if self._is_land_cover:
            return control_map * np.isin(control_map, self._instance_bank.raised_classes)
        return get_object_map(control_map, self._instance_bank)

    def build_inputs(self, layers: Layers, control_map: np.ndarray, rng: np.random.Generator) -> BridgeInputs:
        """Build the inputs of the whole pre image, so that a footprint has one color in all windows."""
        bank, object_map = self._instance_bank, self._get_object_map(control_map)
        ground_image, ground_map = layers["pre"], control_map - object_map
        shadow = sample_shadow(bank.margin, rng) if bank.raised_classes else None
        sample_color = partial(_sample_real_color, exposure=np.exp(rng.uniform(*LOG_EXPOSURE_RANGE)))
        color_image = paint_footprints(object_map, bank, rng, shadow, sample_color)
        if self._is_land_cover:
            ground_image = paint_land_cover(ground_image, ground_map, bank, rng)
        else:
            ground_image = cover_with_ground(ground_image, ground_map > 0, layers["valid"], bank.margin, rng)
        prior = build_filled_inputs(ground_image, color_image, object_map, bank, shadow)["composite"]
        add_flat_roofs(prior, object_map, bank, shadow, int(rng.integers(2**63)))
        inpaint_mask = compute_inpaint_mask(control_map, bank.margin) & layers["valid"]
        prior = np.where(inpaint_mask[..., None], prior, layers["pre"])
        return BridgeInputs(
            reference_image=layers["pre"], composite=prior, inpaint_mask=inpaint_mask, control=control_map
        )

    def postprocess_image(self, image: np.ndarray, inputs: BridgeInputs) -> np.ndarray:
        """Return the bridge's `image` of `inputs` with constrained roofs and blended seams."""
        bank, prior, control_map = self._instance_bank, inputs["composite"], inputs["control"]
        if self._is_land_cover:
            image = cv2.addWeighted(image, LAND_COVER_OUTPUT_WEIGHT, prior, 1 - LAND_COVER_OUTPUT_WEIGHT, 0)
        image = constrain_roofs(image, prior, control_map, bank, large_roof_detail=SIMULATED_ROOF_DETAIL)
        return blend_seams(image, prior, self._get_object_map(control_map) > 0, control_map > 0, bank.margin)

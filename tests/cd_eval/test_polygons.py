import numpy as np
import pytest
import shapely
from rasterio import features
from scipy import ndimage

from cd_eval.polygons import StripPolygonizer


@pytest.mark.parametrize("strip_height", [1, 7, 40])
@pytest.mark.parametrize("density", [0, 0.3, 0.6, 0.9, 1])
def test_polygons_equal_connected_components_for_any_strip_height(density, strip_height):
    rng = np.random.default_rng(0)
    mask, probability = rng.random((40, 50)) < density, rng.random((40, 50))
    polygonizer = StripPolygonizer()
    for top in range(0, len(mask), strip_height):
        polygonizer.add_strip(mask[top : top + strip_height], probability[top : top + strip_height])
    polygons, confidence = polygonizer.merge_parts()

    component_labels, component_count = ndimage.label(mask)
    assert len(polygons) == component_count
    assert shapely.area(polygons).sum() == mask.sum()
    for polygon, actual in zip(polygons, confidence, strict=True):
        assert polygon.is_valid
        assert polygon.geom_type == "Polygon"
        is_inside = features.rasterize([polygon], mask.shape).astype(bool)
        assert np.array_equal(is_inside, component_labels == component_labels[is_inside][0])
        assert actual == pytest.approx(probability[is_inside].mean())

"""Detection and segmentation metrics. A figure that the data cannot give is `None`."""

from jax_anomaly.metrics.curves import Curve, conformal_threshold, overlap
from jax_anomaly.metrics.pixels import PixelMetrics, label_regions, region_areas

__all__ = [
    "Curve",
    "PixelMetrics",
    "conformal_threshold",
    "label_regions",
    "overlap",
    "region_areas",
]

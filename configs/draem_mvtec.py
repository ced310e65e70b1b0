"""DRAEM at its published size on all 15 MVTec AD categories. It needs a GPU or TPU.

jax-anomaly train mvtec --category all --workdir runs/mvtec --config configs/draem_mvtec.py

Textures come from mvtec/dtd/images, if it is there. Post-processing is in pixels of the original
images, which have sides of 700 to 1024. These values are starting points and were not measured:
check them with `sweep postprocess`.
"""

from ml_collections import ConfigDict

SMALL_DEFECTS = ("capsule", "grid", "screw", "toothbrush", "wood")
OTHERS = ("bottle", "cable", "carpet", "hazelnut", "leather", "metal_nut", "pill", "tile")
OTHERS += ("transistor", "zipper")


def get_config() -> ConfigDict:
    usual = {"score": {"sigma": 4.0}, "mask": {"closing": 3, "min_area": 20}}
    light = {"score": {"sigma": 1.0}, "mask": {"closing": 0, "min_area": 5}}
    config = ConfigDict({"method": "draem", "preset": "paper", "loss": {"bce": 1.0, "dice": 1.0}})
    config.categories = dict.fromkeys(OTHERS, usual) | dict.fromkeys(SMALL_DEFECTS, light)
    return config

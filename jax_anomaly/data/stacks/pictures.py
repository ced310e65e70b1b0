"""PNG, JPEG and the other formats that hold one picture. They are written upright."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from etils import epath
from PIL import ExifTags, Image, PngImagePlugin

from jax_anomaly.data import decode
from jax_anomaly.data.stacks.record import Stack
from jax_anomaly.errors import UserError

_AFTER_HEADER = 33  # bytes of a PNG: its signature and first chunk
_BEST: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}


def open_picture(path: Path) -> Stack:
    with Image.open(path) as image:
        kind, mode, info = image.format or "", image.mode, dict(image.info)
        if kind == "PPM" and image.tile[0].codec_name != "raw":  # Pillow would rescale it
            raise UserError(
                "has a depth that cannot be kept in this format: save it as PNG or TIFF"
            )
        decode.limit(*image.size)
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        sides = image.size if turned else image.size[::-1]
        grey = Image.getmodebase(mode) == "L" and mode != "P"
    kind = "JPEG" if kind == "MPO" else kind

    def read(indices: Sequence[int]) -> Iterator[np.ndarray]:
        pixels = np.atleast_3d(decode.picture(epath.Path(path)))
        return iter([pixels[..., [0, 3]] if grey and pixels.shape[2] == 4 else pixels])

    def write(target: Path, images: Iterator[np.ndarray], factor: int) -> None:
        (pixels,) = images
        dpi = [float(value) / factor for value in info.get("dpi", ())][:: -1 if turned else 1]
        if pixels.dtype == np.uint16 and pixels.shape[2] > 1:  # Pillow holds only 8 bits of colour
            content = imagecodecs.png_encode(np.ascontiguousarray(pixels))
            with target.open("wb") as stream:
                stream.write(content[:_AFTER_HEADER])
                if dpi:
                    per_metre = struct.pack(">IIB", *(round(value / 0.0254) for value in dpi), 1)
                    PngImagePlugin.putchunk(stream, b"pHYs", per_metre)
                stream.write(content[_AFTER_HEADER:])
            return
        header = {"dpi": tuple(dpi), "icc_profile": mode != "CMYK" and info.get("icc_profile")}
        options = {name: value for name, value in header.items() if value} | _BEST.get(kind, {})
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(
            target, kind, **options
        )

    return Stack((1, *sides, 1 if grey else 3), read, write)

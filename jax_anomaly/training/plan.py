"""What a training decides from the normal images before it starts: the method and the input."""

import math
from dataclasses import replace

import numpy as np

from jax_anomaly.config import dotted
from jax_anomaly.config.dotted import Flat
from jax_anomaly.config.rules import sides
from jax_anomaly.config.specs import LoopSpec
from jax_anomaly.data import layouts
from jax_anomaly.data.placement.grid import Grid, Sort
from jax_anomaly.data.preprocess import InputFormat
from jax_anomaly.data.survey import Survey
from jax_anomaly.errors import UserError
from jax_anomaly.methods.record import Canvas
from jax_anomaly.runtime import progress
from jax_anomaly.settings import Settings

_STRIP = 3.5  # a side this many times the other makes a strip
_TILE_ASPECT = 2.5  # of a strip's tiles
_MOST_TILES = 12
_OVERLAP = 0.125
_TINY = 48  # pixels a side
_VOLUME_SIDE, _LARGEST_SLICE = 96, 512  # voxels


def provisional(stated: Flat) -> Settings:
    """The settings before any image is seen. They find mistakes, and say how to open the data."""
    undecided = {} if "method" in stated else {"method": "features"}  # which takes any data.size
    return Settings.resolve(stated, _implied(stated)[0] or undecided)


def decide(stated: Flat, dataset: layouts.Dataset, survey: Survey) -> tuple[Settings, InputFormat]:
    """The settings with the method and the input's shape filled in, and the input's format."""
    method, why = _implied(stated)
    if not method and "method" not in stated:
        name, why = _suited(survey, len(dataset.train))
        method = {"method": name}
    if method:
        progress.note(f"method {method['method']}, since {why}; --method chooses another")
    settings = Settings.resolve(stated, method)
    if survey.sort:
        return _for_volumes(settings, stated | method, survey, survey.sort)
    if not survey.of_volumes and (settings.data.spacing or settings.data.slices > 1):
        raise UserError("data.spacing and data.slices are for volumes: set data.size for images")
    spec, canvas_fn = settings.data, settings.method.canvas
    input_format = survey.input_format(sides(spec.size or 64), spec.channels)
    if spec.size is None and canvas_fn:
        input_format = _fitted(input_format, survey, canvas_fn(settings.config), spec.tile)
    else:
        input_format = replace(input_format, tile=bool(spec.tile))
    h, w = input_format.size
    how = (
        f"tiles, at {round(input_format.zoom, 2):g} of the files' scale"
        if input_format.tile
        else "pixels"
    )
    levels = input_format.intensity.describe()
    progress.note(f"input: {w}x{h} {how}, in {input_format.channels} channel(s); {levels}")
    decided = {"data.size": h if h == w else (h, w), "data.tile": input_format.tile}
    return Settings.resolve(stated, method, decided), input_format


def _for_volumes(
    settings: Settings, stated: Flat, survey: Survey, sort: Sort
) -> tuple[Settings, InputFormat]:
    """`decide` for volumes: a voxel size, and slices that hold the usual body at that size."""
    defaults = settings.method.on_volumes(settings.config.preset, sort.is_ct)
    settings = Settings.resolve(defaults, stated)
    spec, canvas_fn = settings.data, settings.method.canvas
    canvas, extent = canvas_fn(settings.config) if canvas_fn else Canvas(64), np.array(sort.extent)
    if spec.channels not in (None, survey.channels):
        raise UserError(f"data.channels={spec.channels}, but the volumes have {survey.channels}")
    side = canvas.side if canvas.least_zoom is None else max(canvas.side, _VOLUME_SIDE)
    own, across = math.sqrt(math.prod(sort.spacing[1:])), math.sqrt(extent.prod())
    if spec.spacing:
        spacing = np.broadcast_to(spec.spacing, 3)[::-1].tolist()
    else:
        if spec.tile:
            fine = own
        elif spec.size:
            fine = float((extent / sides(spec.size)).max())
        else:
            fine = max(across / side, min(own, across / max(canvas.enlarged, 1)))
        fine = own if abs(fine / own - 1) < 0.15 and not spec.size else float(f"{fine:.3g}")
        spacing = [round(max(fine, sort.spacing[0]), 4), round(fine, 4), round(fine, 4)]
    units = np.minimum(extent / spacing[1:], side if spec.tile else _LARGEST_SLICE) / canvas.stride
    h, w = (
        sides(spec.size)
        if spec.size
        else (np.ceil(units - 0.1) * canvas.stride).clip(4).astype(int).tolist()
    )
    grid = Grid(tuple(spacing), spec.slices, sort)
    voxel = " x ".join(f"{side:g}" for side in spacing[::-1])
    progress.note(
        f"input: {spec.slices} slice(s) of {w}x{h} voxels of {voxel} mm, "
        f"in {survey.channels} contrast(s), "
        + ("in Hounsfield units" if any(sort.is_ct) else "scaled by each scan's own tissue")
    )
    decided = {"data.size": h if h == w else (h, w), "data.tile": bool(spec.tile)}
    decided["data.spacing"] = spec.spacing or tuple(spacing[::-1])
    input_format = replace(survey.input_format((h, w)), grid=grid, overlap=_OVERLAP)
    return Settings.resolve(defaults, stated, decided), input_format


def _implied(stated: Flat) -> tuple[Flat, str]:
    """The method that the other settings call for, if none is named, and the reason."""
    if "method" in stated:
        return {}, ""
    if stepwise := [key for key in stated if key == "preset" or key in LoopSpec.declared()]:
        return {"method": "anoddpm"}, f"{stepwise[0]} is set"
    # A size that only one network can take says nothing about which of them suits the images.
    stated, errors = {key: value for key, value in stated.items() if key != "data.size"}, {}
    for name in ("anoddpm", "features"):
        try:
            Settings.resolve(stated, {"method": name})
        except UserError as error:
            errors[name] = error
    if len(errors) == 2:
        known = dotted.flatten(Settings.resolve({"method": "features"}).config)
        own = stated.keys() - dotted.flatten(Settings.resolve({"method": "anoddpm"}).config).keys()
        raise errors["features" if own & known.keys() else "anoddpm"]
    if errors:
        name = "features" if "anoddpm" in errors else "anoddpm"
        return {"method": name}, "only it takes these settings"
    return {}, ""


def _suited(survey: Survey, count: int) -> tuple[str, str]:
    """The better method for such images, and the reason.

    Pretrained features know photographs. Diffusion wins on scans, whose healthy slices differ from
    each other by more than a lesion changes one.
    """
    side = np.median(survey.sizes.max(1))
    if survey.of_volumes:
        return "anoddpm", "the scans are volumes"
    if survey.channels not in (1, 3) or survey.channel_names:
        return "anoddpm", f"the images' {survey.channels} channels are not a photograph's"
    if side < _TINY:
        return (
            "anoddpm",
            f"images of {side:.0f} pixels a side are too small for pretrained features",
        )
    areas = survey.areas_on_black
    plausible = side <= 512 if survey.channels == 1 else side <= 256 and count >= 200
    # A rigid part on black always covers about the same area, and the slices of a body do not.
    if plausible and len(areas) > 0.8 * len(survey.sizes) and areas.std() > 0.12 * areas.mean():
        return "anoddpm", "the images look like slices of scans: shapes of many sizes, on black"
    return "features", "the images look like photographs"


def _fitted(base: InputFormat, survey: Survey, canvas: Canvas, tile: bool | None) -> InputFormat:
    """The format in which a typical image keeps its aspect ratio, whole or in tiles."""
    usual = np.exp(np.median(np.log(survey.sizes), axis=0))

    def rounded(size: np.ndarray) -> tuple[int, int]:
        units = np.round(size / canvas.stride).clip(
            math.ceil(4 / canvas.stride), 4096 // canvas.stride
        )
        return int(units[0]) * canvas.stride, int(units[1]) * canvas.stride

    if tile:
        return replace(base, size=rounded(np.full(2, canvas.side)), tile=True)
    side = math.sqrt(usual.prod())
    zoom = min(canvas.side, max(side, canvas.enlarged)) / side
    if tile is None and canvas.least_zoom is not None:
        if usual.max() > _STRIP * usual.min():
            aspect = max(_TILE_ASPECT, usual.max() / usual.min() / _MOST_TILES)
            across = np.clip(usual.min(), *np.divide([canvas.enlarged, canvas.side], aspect**0.5))
            size = rounded(np.where(usual == usual.min(), across, across * aspect))
            return replace(
                base, size=size, tile=True, zoom=float(min(size) / usual.min()), overlap=_OVERLAP
            )
        if zoom < canvas.least_zoom / 1.5:
            # A whole number of tiles a side, so that they overlap no more than they must.
            count = min(round(canvas.least_zoom / zoom), math.isqrt(_MOST_TILES))
            size = rounded(usual * zoom)
            span = np.array(size) * (count - (count - 1) * _OVERLAP) - count
            return replace(
                base, size=size, tile=True, zoom=float((span / usual).min()), overlap=_OVERLAP
            )
    return replace(base, size=rounded(usual * zoom))

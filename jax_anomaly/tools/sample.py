"""`sample` and `animate`: images that a generative model makes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Array

from jax_anomaly import diffusion
from jax_anomaly.data import discovery, inputs
from jax_anomaly.detection.detector import Detector
from jax_anomaly.detection.latents import Coder
from jax_anomaly.errors import UserError
from jax_anomaly.rendering import panels
from jax_anomaly.runtime import keys, paths, progress
from jax_anomaly.runtime.encoding import png_bytes
from jax_anomaly.runtime.outputs import results_folder

_SHOWN, _ROW = 32, 8  # samples on the sheet
_FRAMES = 25  # each way


def sample(
    detector: Detector,
    out: paths.PathLike,
    count: int,
    steps: int | None,
    seed: int,
    temperature: float | None = None,
) -> epath.Path:
    """The path of a sheet of new images, each of which is also written as a file.

    They are denoised noise, or decoded codes from the prior with its deviation times `temperature`.
    """
    if count < 1 or (steps is not None and steps < 1):
        raise UserError("--count and --steps must be at least 1")
    generate, batch = _generator(detector, steps, temperature), detector.batch_size
    key_of, shown = partial(jax.random.fold_in, jax.random.key(seed % 2**31)), []
    with results_folder(out, ["samples.png"]) as folder:
        for first in progress.bar(range(0, count, batch), "sampling", -(-count // batch), "batch"):
            images = generate(jax.vmap(key_of)(np.arange(first, first + batch)))
            for index, image in enumerate(np.asarray(images)[: count - first], first):
                (folder / f"{index:04d}.png").write_bytes(png_bytes(panels.colour(image)))
                if index < _SHOWN:
                    shown.append(image)
        rows = {f"from {i}": np.stack(shown[i : i + _ROW]) for i in range(0, len(shown), _ROW)}
        (folder / "samples.png").write_bytes(png_bytes(panels.grid(rows)))
    return paths.absolute(out) / "samples.png"


def _generator(detector: Detector, steps: int | None, temperature: float | None) -> Callable:
    """A function from keys to images, one for each, so that none depends on the batch's size."""
    settings, coder = detector.settings, Coder(detector)
    name, latent = settings.config.method, settings.method.latent
    if latent and latent.generative:
        spread = 1.0 if temperature is None else temperature
        if steps is not None:
            raise UserError(f"--steps is for diffusion: {name} takes --temperature")
        if not 0 <= spread <= 100:
            raise UserError(f"--temperature {spread:g} must be from 0 to 100")
        code_fn = jax.vmap(lambda key: spread * jax.random.normal(key, (coder.dimensions,)))
        return lambda batch: coder.decode(code_fn(batch))
    if not settings.method.diffusion:
        raise UserError(f"{name} generates no images: that takes diffusion, or codes with a prior")
    if temperature is not None:
        raise UserError(f"--temperature is not for diffusion: {name} takes --steps")
    apply_fn, schedule, noise_fn, depth, _ = detector.diffusion
    shape = (1, *detector.input_format.shape)

    @jax.jit
    @partial(jax.vmap, in_axes=(None, 0))
    def denoised(params: Any, key: Array) -> Any:
        start, reverse = jax.random.split(key)
        x, denoise_fn = noise_fn(start, shape, depth - 1), partial(apply_fn, params)
        return diffusion.denoise(reverse, denoise_fn, x, schedule, noise_fn, depth, steps)[0]

    return partial(denoised, jax.device_put(detector.weights))


def animate(detector: Detector, image: paths.PathLike, out: paths.PathLike) -> epath.Path:
    """A GIF of the image being noised to the scoring depth, then denoised by the paper's chain."""
    apply_fn, schedule, noise_fn, _, depth = detector.diffusion
    first, *others = inputs.from_inputs(image, detector.input_format.channels)
    if others:
        raise UserError(f"{image} holds several images: name one")
    clean = detector.input_format.centre(first)[None]
    forward, reverse = jax.random.split(keys.stream(detector.settings.config.seed, "show"))
    field = noise_fn(forward, clean.shape, depth - 1)
    marks = np.unique(np.linspace(0, depth, _FRAMES + 1).round().astype(int)).tolist()

    @jax.jit
    def step(params: Any, x: Array, t: Array) -> Any:
        key = jax.random.fold_in(reverse, t)
        return diffusion.step(key, partial(apply_fn, params), x, schedule, noise_fn, t)

    def frame(title: str, x: Any, at: int) -> np.ndarray:
        error = ((diffusion.add_noise(schedule, clean, 0 * field, at - 1) - x) ** 2).mean(-1)
        cells = {
            "input": panels.colour(clean[0]),
            title: panels.colour(x[0]),
            "squared difference": panels.heat(np.asarray(error[0]), (0, 0.5)),
        }
        return panels.row({name: panels.enlarge(cell, 256) for name, cell in cells.items()})

    frames, params = [], jax.device_put(detector.weights)
    for at in marks:
        x = diffusion.add_noise(schedule, clean, field, at - 1)
        frames.append(frame(f"noising, depth {at}", x, at))
    for t in progress.bar(reversed(range(depth)), "denoising", depth, "step"):
        x = step(params, x, t)
        if t in marks:
            frames.append(frame(f"denoising, depth {t}", x, t))
    name = discovery.stem(epath.Path(image).name) + ".gif"
    with results_folder(out, [name], [first.source]) as folder:
        durations = [800, *[90] * (len(frames) - 2), 2000]
        (folder / name).write_bytes(panels.gif_bytes(frames, durations))
    return paths.absolute(out) / name

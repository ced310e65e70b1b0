"""The published table of Noise2Noise binning.

    python -m benchmarks.binning FOLDER|IMAGE [--noise gaussian poisson demosaiced ...]
    python -m benchmarks.binning NOISY_FOLDER --clean CLEAN_FOLDER

An image with unclipped noise is binned, clipped to 0..255 and compared with the binned clean image.
The peers denoise the mean-binned image, each tuned for each image against its clean version, and
BM3D is also given the true spectrum of correlated noise. Ours is one network for all the noisy
images, with the default settings, and never sees a clean one.
"""

import argparse
import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import metrics, restoration

import jax_anomaly as ja
from benchmarks.tables import markdown
from jax_anomaly.binning.blocks import mean_binned

Pair = tuple[np.ndarray, np.ndarray]  # noisy and clean, each (h, w, c)
Denoiser = Callable[[np.ndarray, Any], np.ndarray]


def counted(rng: np.random.Generator, clean: np.ndarray) -> np.ndarray:
    return 10.0 * rng.poisson(clean / 10)  # ten grey levels a count


def demosaiced(rng: np.random.Generator, clean: np.ndarray) -> Pair:
    """Through a Bayer sensor with Gaussian noise of σ 25, and bilinear interpolation."""
    y, x = np.indices(clean.shape[:2]) % 2
    sensors, weights = (y + x)[..., None] == np.arange(3), np.outer([1, 2, 1], [1, 2, 1])[..., None]

    def filled(image: np.ndarray) -> np.ndarray:
        sums, counts = (ndimage.convolve(one * sensors, weights) for one in (image, 1.0))
        return np.where(sensors, image, sums / counts)

    return filled(clean + rng.normal(0, 25, clean.shape)), filled(clean)


def scintillator(rng: np.random.Generator, clean: np.ndarray) -> Pair:
    """Grey photon counts, whose light spreads with a σ of one pixel, and read noise of σ 2."""
    grey = clean.mean(-1, keepdims=True)
    noisy, clean = (ndimage.gaussian_filter(x, (1, 1, 0)) for x in (counted(rng, grey), grey))
    return noisy + rng.normal(0, 2, grey.shape), clean


NOISES = {
    "gaussian": lambda rng, clean: (clean + rng.normal(0, 30, clean.shape), clean),
    "gaussian50": lambda rng, clean: (clean + rng.normal(0, 50, clean.shape), clean),
    "poisson": lambda rng, clean: (counted(rng, clean), clean),
    "demosaiced": demosaiced,
    "scintillator": scintillator,
}


def peers() -> dict[str, tuple[Denoiser, float]]:
    """Each takes a multiple of the true noise, as its strength. The search starts at this one."""
    found: dict[str, tuple[Denoiser, float]] = {
        "TV": (lambda x, n: restoration.denoise_tv_chambolle(x, n.std(), channel_axis=-1), 0.7),
        "NLM": (lambda x, n: restoration.denoise_nl_means(x, 5, 6, n.std(), channel_axis=-1), 0.9),
    }
    return found | ({"BM3D": (block_matched, 1.0)} if importlib.util.find_spec("bm3d") else {})


def block_matched(image: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Colour or grey BM3D, with the noise's deviation, or its spectrum if it is not white."""
    import bm3d

    power = np.mean(np.abs(np.fft.fft2(noise - noise.mean(), axes=(0, 1))) ** 2, -1)
    power = ndimage.gaussian_filter(power, len(power) / 32, mode="wrap")
    known = power if power.max() > 2 * power.min() else noise.std()
    return bm3d.bm3d_rgb(image, known) if image.shape[2] == 3 else bm3d.bm3d(image[..., 0], known)


def quality(result: np.ndarray, clean: np.ndarray) -> tuple[float, float]:
    result = result.clip(0, 255).astype(np.float64).reshape(clean.shape)
    psnr = metrics.peak_signal_noise_ratio(clean, result, data_range=255)
    return psnr, metrics.structural_similarity(clean, result, data_range=255, channel_axis=-1)


def tuned(denoise: Denoiser, start: float, noisy: np.ndarray, clean: np.ndarray) -> list[float]:
    """Climb in steps of 15% until both neighbours are worse. Returns PSNR, SSIM and seconds."""
    tried, best, noise = {}, 0, (noisy - clean) / 255
    while untried := [step for step in (best, best - 1, best + 1) if step not in tried]:
        started = time.perf_counter()
        result = denoise(noisy / 255, start * noise * 1.15 ** untried[0])
        seconds = time.perf_counter() - started
        tried[untried[0]] = [*quality(255 * result, clean), seconds]
        best = max(tried, key=tried.__getitem__)
    return tried[best]


def table(title: str, images: list[Pair], wanted: list[str] | None) -> None:
    noisy = [image.astype(np.float32) for image, _ in images]
    pairs = [
        (mean_binned(a, 2), mean_binned(b, 2)) for a, (_, b) in zip(noisy, images, strict=True)
    ]
    rows: list[list[Any]] = [["mean", *np.mean([quality(*p) for p in pairs], 0), None, None]]
    with tempfile.TemporaryDirectory() as run:
        times = []
        for _ in ("train and apply", "apply"):
            started = time.perf_counter()
            results = ja.bin(noisy, workdir=run)
            times.append(time.perf_counter() - started)
    figures = np.mean([quality(a, b) for a, (_, b) in zip(results, pairs, strict=True)], 0)
    rows.append(["ours", *figures, times[1] / len(images), round(times[0])])
    for name, peer in peers().items():
        if wanted is None or name in wanted:
            rows.append([name, *np.mean([tuned(*peer, *pair) for pair in pairs], 0), None])
    print(
        markdown([title, "PSNR", "SSIM", "s an image", "s with training"], rows),
        flush=True,
    )


def read(data: Path, mode: str) -> list[np.ndarray]:
    paths = sorted(data.glob("*.png")) if data.is_dir() else [data]
    images = [np.atleast_3d(np.asarray(Image.open(p).convert(mode), np.float64)) for p in paths]
    return [image[: len(image) // 2 * 2, : image.shape[1] // 2 * 2] for image in images]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of PNG files, or one")
    parser.add_argument("--clean", type=Path, help="the references, if DATA has real grey frames")
    parser.add_argument("--noise", nargs="+", choices=NOISES, default=["gaussian", "poisson"])
    parser.add_argument("--peers", nargs="*", help="default: all that are installed")
    args = parser.parse_args()
    if args.clean:  # each reference gets the gain and offset that fit its frame
        frames = zip(read(args.data, "L"), read(args.clean, "L"), strict=True)
        fitted = [(a, np.polyval(np.polyfit(b.ravel(), a.ravel(), 1), b)) for a, b in frames]
        table(args.data.name, fitted, args.peers)
        return
    for noise in args.noise:
        rng = np.random.default_rng(0)
        images = [NOISES[noise](rng, image) for image in read(args.data, "RGB")]
        table(f"{args.data.name}, {noise}", images, args.peers)


if __name__ == "__main__":
    main()

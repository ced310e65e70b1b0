"""An image as the 2x2 blocks that binning works on, and a binned image back in its units."""

from dataclasses import dataclass

import numpy as np

from jax_anomaly.binning import correlation

_NOISE = 0.25  # the deviation of a block's mean, as the network sees it
_CLOSE = 1e-4  # the relative error that is allowed in an image's mean
_CORRELATED = 1.35  # coarse noise over fine noise, above which the noise is not white
_SMOOTHEST = 0.2  # the quantile at which a scene's detail makes up for the scatter of the noise
_LEEWAY = 2.0  # for the scatter of a variance over 25 pixels


@dataclass(frozen=True)
class Blocks:
    """An image as blocks of four pixels, scaled so that all images have the same noise.

    Attributes:
        values: (h, w, 4, c), minus `mean` and divided by `unit`.
        unit: in proportion to the noise's deviation, and 0 if there is no noise.
        alpha: the binned transparency, with 0 or 1 channels.
    """

    values: np.ndarray
    mean: np.ndarray
    unit: float
    alpha: np.ndarray
    is_grey: bool

    @classmethod
    def of(
        cls, image: np.ndarray, factor: int, correlated: tuple[float, ...] | None = None
    ) -> "Blocks":
        """The blocks of a grey or RGB image, which may have transparency as a further channel.

        Rows and columns that do not fill a block are dropped. For a factor of 4, each of a block's
        four values is the mean of 2x2 pixels, so their noises are still independent.

        If the noise looks `correlated`, as `data.correlation` describes, a block's own differences
        say little of it. They are replaced: one diagonal's pixels both become the block's mean plus
        the deviation of its noise, and the other's the mean minus that.
        """
        h, w = (side // factor for side in image.shape[:2])
        colours = 1 if image.shape[2] < 3 else 3
        image = image[: h * factor, : w * factor]
        colour, alpha = image[..., :colours], image[..., colours:]
        mean = np.array([colour[..., c].mean(dtype=np.float64) for c in range(colours)])
        centred = colour - mean.astype(np.result_type(image, np.float32))
        pixels = mean_binned(centred.astype(np.float32, copy=False), factor // 2)
        values = pixels.reshape(h, 2, w, 2, colours).swapaxes(1, 2).reshape(h, w, 4, colours)
        if correlated and looks_correlated(pixels):
            plain = values.mean(2, keepdims=True)
            deviations = _deviations(plain[:, :, 0], correlation.unpacked(correlated))
            values = plain + deviations[:, :, None] * np.array([[1], [-1], [-1], [1]], "f")
        a, b, c, d = np.moveaxis(values, 2, 0)
        unit = float(np.sqrt(np.square(a - b - c + d, dtype=np.float64).mean())) / 4 / _NOISE
        if unit <= 1e-6 * max(values.max(), -values.min()):  # only rounding error
            unit = 0.0
        alpha = mean_binned(alpha.astype(np.float64), factor)
        is_grey = colours == 1 or bool((colour == colour[..., :1]).all())
        return cls(values / np.float32(unit or 1), mean, unit, alpha, is_grey)

    def plain(self) -> np.ndarray:
        """The mean of each block."""
        return self.values.mean(2)

    def ties(self) -> float:
        """The share of blocks whose diagonals nearly agree: 4% if Gaussian, more for counts."""
        a, b, c, d = np.moveaxis(self.values, 2, 0)
        return float(np.mean(np.abs(a - b - c + d) < 4 * _NOISE / 20))

    def skew(self) -> float:
        """How skewed the noise is: 0 if Gaussian, and about 1 / √n for counts of n.

        It is the mean product of a block's three differences, each capped at its deviation so that
        edges count for little. Clipping skews dark and bright blocks opposite ways, so those are
        measured apart.
        """
        a, b, c, d = np.moveaxis(self.values / (4 * _NOISE), 2, 0)
        across, down, along = (x.clip(-1, 1) for x in (a - b - c + d, a + b - c - d, a - b + c - d))
        product, is_bright = across * down * along, a + b + c + d > 0
        sums = (product.sum(dtype=np.float64, where=part) for part in (is_bright, ~is_bright))
        return float(6.4 * sum(map(abs, sums)) / product.size)  # 2, times 3.2 for the caps

    def restrained(self, binned: np.ndarray) -> np.ndarray:
        """`binned`, drawn back to the plain mean wherever it is further from it than the noise is.

        The two diagonals also differ by the finest detail. In a nearly clean image that is most of
        their difference, and the network would remove it as noise.
        """
        from scipy import ndimage

        def around(plane: np.ndarray) -> np.ndarray:
            return ndimage.uniform_filter(plane, 5, mode="nearest")

        result = self.plain()
        for channel in range(binned.shape[-1]):
            a, b, c, d = np.moveaxis(self.values[..., channel], 2, 0)
            ours, plain = binned[..., channel], result[..., channel]
            across = around((a - b - c + d) ** 2) / 16
            along = sum(around(slope**2) - around(slope) ** 2 for slope in (a - d, b - c)) / 16
            # Noise is as strong in both. Detail is mostly along the rows and columns.
            noise = _by_level(around(ours), across - np.maximum(along - across, 0) / 2)
            change = np.maximum(around((ours - plain) ** 2), 1e-20)
            plain += (ours - plain) * np.minimum(_LEEWAY * noise / change, 1) ** 2
        return result

    def restored(self, binned: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """(h, w, c) at the scale of `values`, in the image's units and type and with its mean."""
        planes = [
            _with_mean(binned[..., c].astype(np.float64) * (self.unit or 1), mean, dtype)
            for c, mean in enumerate(self.mean)
        ]
        alpha = self.alpha if dtype.kind == "f" else self.alpha.round()
        return np.dstack([*planes, alpha.astype(dtype)])


def mean_binned(image: np.ndarray, factor: int) -> np.ndarray:
    if factor == 1:
        return image
    first, *others = (image[i::factor, j::factor] for i, j in np.ndindex(factor, factor))
    return sum(others, first) / factor**2


def looks_correlated(image: np.ndarray) -> bool:
    """Whether the flattest parts vary less from pixel to pixel than from block to block.

    White noise has the same power in every Haar band. JPEG, demosaicing and interpolation take it
    from the finest, and often only from the colour.
    """
    h, w = (min(side, 1024) // 8 * 8 for side in image.shape[:2])
    if h * w < 64 * 64:
        return False
    pixels = image[:h, :w, : 1 if image.shape[2] < 3 else 3].astype(np.float64)
    views = [pixels.mean(-1), pixels[..., 0] - pixels[..., -1]]
    return any(map(_coarse_noise_is_stronger, views))


def _coarse_noise_is_stronger(plane: np.ndarray) -> bool:
    powers = []  # of each level's bands, in each 8x8 square
    for side in (4, 2, 1):
        a, b, c, d = (plane[i::2, j::2] for i, j in np.ndindex(2, 2))
        bands = np.dstack([a - b - c + d, a + b - c - d, a - b + c - d]) / 2
        powers.append(mean_binned(bands**2, side))
        plane = (a + b + c + d) / 2
    # Chosen by the coarsest level, which under white noise says nothing of the other two.
    structure = powers[2].sum(-1)
    varying = powers[0].sum(-1) + powers[1].sum(-1) > 0
    if varying.sum() < 64:
        return False
    flat = varying & (structure <= np.quantile(structure[varying], 0.4))
    return bool(powers[1][flat, 0].mean() > _CORRELATED**2 * powers[0][flat, 0].mean())


def _deviations(binned: np.ndarray, correlated: np.ndarray) -> np.ndarray:
    """The deviation of each value's noise, from the smoothest places that are about as bright."""
    from scipy import ndimage

    band = correlation.finest_band(np.pad(binned, ((0, 1), (0, 1), (0, 0)), "reflect"))
    levels, powers = (ndimage.uniform_filter(x, (11, 11, 1)) for x in (binned, band**2))
    is_grey = (binned == binned[..., :1]).all()
    shares = np.resize(correlation.finest_share(correlated)[: 1 if is_grey else 3], binned.shape[2])
    variances = [
        _by_level(levels[..., c], powers[..., c] / share, _SMOOTHEST)
        for c, share in enumerate(shares)
    ]
    return np.sqrt(np.dstack(variances))


def _by_level(level: np.ndarray, variance: np.ndarray, quantile: float = 0.5) -> np.ndarray:
    """For each pixel, a quantile of the variances of those about as bright, as for photon noise."""
    levels, variances = (x.ravel()[:: 1 + level.size // 30_000] for x in (level, variance))
    groups = np.array_split(np.argsort(levels), np.clip(len(levels) // 500, 1, 12))
    middles = np.array([np.median(levels[group]) for group in groups])
    typical = np.array([np.quantile(variances[group], quantile) for group in groups])
    # Levels that occur only in texture would pass for noisy. Noise does not peak between levels,
    # except by the little that clipping takes from both ends; a level with none is a mask.
    noisy = np.where(typical > 1e-6, typical, np.inf)
    lowest = np.maximum(np.minimum.accumulate(noisy), np.minimum.accumulate(noisy[::-1])[::-1])
    return np.interp(level, middles, typical.clip(0, 3 * lowest)).astype(np.float32)


def _with_mean(values: np.ndarray, mean: float, dtype: np.dtype) -> np.ndarray:
    """`values` in `dtype`, offset so that they have `mean` after rounding and clipping."""
    values += mean - values.mean()
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if dtype.kind == "f":
        return values.clip(limits.min, limits.max).astype(dtype)
    reach = 1.0 + max(limits.min - values.min(), values.max() - limits.max, 0)
    offset = 0.0
    for _ in range(40):
        levels = (values + offset).round().clip(limits.min, limits.max)
        error = levels.mean() - mean
        if abs(error) <= max(_CLOSE * abs(mean), 0.5 / values.size):
            break
        reach /= 2
        offset -= np.sign(error) * reach
    return levels.astype(dtype)

"""A DRAEM training step in eager PyTorch, with its defects made on the host."""

import numpy as np
import torch
from scipy import ndimage
from torch import nn
from torch.nn import functional

SIZE, FOLD = 128, 4


def layer(given: int, made: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(32, made), nn.ReLU(True)
    )


class EncoderDecoder(nn.Module):
    def __init__(self, inputs: int, widths: tuple[int, ...], outputs: int, skips: bool) -> None:
        super().__init__()
        self.skips, given = skips, inputs * FOLD**2
        self.down, self.up, self.after = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for width in widths:
            self.down.append(nn.Sequential(layer(given, width), layer(width, width)))
            given = width
        for level in reversed(range(len(widths) - 1)):
            width = widths[max(level - 1, 0)]
            inner = width if skips else given
            self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), layer(given, inner)))
            joined = inner + widths[level] * skips
            self.after.append(nn.Sequential(layer(joined, inner), layer(inner, width)))
            given = width
        self.head = nn.Conv2d(given, outputs * FOLD**2, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, features = functional.pixel_unshuffle(x, FOLD), []
        for block in self.down:
            features.append(x := block(functional.max_pool2d(x, 2) if features else x))
        for up, after, skip in zip(self.up, self.after, features[-2::-1], strict=True):
            x = after(torch.cat([up(x), skip], 1) if self.skips else up(x))
        return functional.pixel_shuffle(self.head(x), FOLD)


def corrupt(rng: np.random.Generator, image: np.ndarray, texture: np.ndarray) -> np.ndarray:
    """The corrupted image, with its mask as a last channel."""
    cells = 2 ** rng.integers(0, 6, 2)
    angles = rng.uniform(0, 2 * np.pi, cells + 1)
    (i, y), (j, x) = (np.divmod(np.arange(SIZE) * n / SIZE, 1) for n in cells)
    y, x, field = y[:, None], x[None], 0
    u, v = (t**3 * (t * (6 * t - 15) + 10) for t in (y, x))
    for di, dj in np.ndindex(2, 2):
        angle = angles[np.ix_(i.astype(int) + di, j.astype(int) + dj)]
        slope = np.cos(angle) * (y - di) + np.sin(angle) * (x - dj)
        field = field + (u if di else 1 - u) * (v if dj else 1 - v) * slope
    mask = ndimage.rotate(2**0.5 * field, rng.uniform(-90, 90), reshape=False, order=1) > 0.5
    texture = np.clip(texture * rng.uniform(0.5, 1.5) + rng.uniform(-0.3, 0.3, 3), -1, 1)
    return np.dstack([image + mask[..., None] * rng.uniform(0.2, 1) * (texture - image), mask])


def loss(
    rebuilt: torch.Tensor, clean: torch.Tensor, logits: torch.Tensor, masks: torch.Tensor
) -> torch.Tensor:
    x, y = (rebuilt + 1) / 2, (clean + 1) / 2
    taps = torch.exp(-0.5 * (torch.arange(-5, 6, device=x.device) / 1.5) ** 2)
    moments, taps = torch.cat([x, y, x * x + y * y, x * y], 1), (taps / taps.sum()).repeat(12, 1, 1)
    for kernel in (taps[..., None], taps[:, None]):
        moments = functional.conv2d(moments, kernel, padding="same", groups=12)
    mx, my, squares, product = moments.chunk(4, 1)
    ssim = (2 * mx * my + 1e-4) / (mx * mx + my * my + 1e-4)
    ssim = ssim * (2 * (product - mx * my) + 9e-4) / (squares - mx * mx - my * my + 9e-4)
    entropy = functional.binary_cross_entropy_with_logits(logits, masks, reduction="none")
    chances, pixels = logits.sigmoid(), (1, 2, 3)
    dice = (2 * (chances * masks).sum(pixels) + 1) / ((chances + masks).sum(pixels) + 1)
    mask_loss = (entropy * (1 + (chances - masks) ** 2)).mean() + 1 - dice.mean()
    return functional.mse_loss(x, y) + 1 - ssim.mean() + mask_loss

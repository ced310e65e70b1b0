"""Our U-Net's architecture and weights in the diffusers library."""

import json
from pathlib import Path

import numpy as np
import torch
from diffusers import UNet2DModel
from diffusers.models.downsampling import Downsample2D
from diffusers.models.upsampling import Upsample2D
from torch.nn.functional import pixel_shuffle, pixel_unshuffle


class Network(torch.nn.Module):
    def __init__(self, scratch: Path, preset: str) -> None:
        super().__init__()
        shape = json.loads((scratch / f"{preset}.json").read_text())
        self.fold, self.size, learnt = shape["fold"], shape["size"], shape["resampling_blocks"]
        widths = [shape["width"] * multiplier for multiplier in shape["multipliers"]]
        down, up = (
            [
                f"Attn{way}Block2D"
                if level in shape["attention_levels"]
                else f"Resnet{way}sampleBlock2D"
                if learnt
                else f"{way}Block2D"
                for level in range(len(widths))
            ]
            for way in ("Down", "Up")
        )
        self.unet = unet = UNet2DModel(
            in_channels=self.fold**2,
            out_channels=self.fold**2,
            block_out_channels=widths,
            layers_per_block=shape["blocks"],
            down_block_types=down,
            up_block_types=up[::-1],
            downsample_type="resnet",
            upsample_type="resnet",
            flip_sin_to_cos=False,
        )
        for block, width in zip(unet.down_blocks[:-1], widths, strict=False):
            if not learnt:
                block.downsamplers[0] = Downsample2D(width, use_conv=False)
        for block, width in zip(unet.up_blocks[:-1], widths[::-1], strict=False):
            if not learnt:
                block.upsamplers[0] = Upsample2D(width, use_conv=False)
        with np.load(scratch / f"{preset}.npz") as weights, torch.no_grad():
            self._load(weights, shape["heads"])
            assert sum(weights[k].size for k in weights) == sum(map(torch.numel, unet.parameters()))

    def forward(self, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        if self.fold == 1:
            return self.unet(x, t).sample
        return pixel_shuffle(self.unet(pixel_unshuffle(x, self.fold), t).sample, self.fold)

    def _load(self, weights: np.lib.npyio.NpzFile, heads: int) -> None:
        def fill(layer: torch.nn.Module, name: str, part: int | None = None) -> None:
            kernel = weights[f"{name}/scale" if f"{name}/scale" in weights else f"{name}/kernel"]
            bias = weights[f"{name}/bias"]
            if part is not None:
                kernel, bias = (
                    a.reshape(*a.shape[:-1], heads, 3, -1)[..., part, :] for a in (kernel, bias)
                )
                kernel = kernel.reshape(len(kernel), -1)
            kernel = kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
            layer.weight.copy_(torch.tensor(kernel.reshape(layer.weight.shape)))
            layer.bias.copy_(torch.tensor(bias.ravel()))

        unet, residuals, attentions = self.unet, [], []
        fill(unet.time_embedding.linear_1, "time1")
        fill(unet.time_embedding.linear_2, "time2")
        fill(unet.conv_in, "stem")
        fill(unet.conv_norm_out, "norm")
        fill(unet.conv_out, "head")
        for block in (*unet.down_blocks, unet.mid_block, *unet.up_blocks):
            resamplers = getattr(block, "downsamplers", None) or getattr(block, "upsamplers", None)
            residuals += [*block.resnets, *(r for r in resamplers or () if hasattr(r, "norm1"))]
            attentions += getattr(block, "attentions", ())
        for index, block in enumerate(residuals):
            names = {"time": block.time_emb_proj, "shortcut": block.conv_shortcut}
            names |= {name: getattr(block, name) for name in ("norm1", "conv1", "norm2", "conv2")}
            for name, layer in names.items():
                if layer is not None:
                    fill(layer, f"ResidualBlock_{index}/{name}")
        for index, block in enumerate(attentions):
            block.heads = heads
            fill(block.group_norm, f"Attention_{index}/norm")
            fill(block.to_out[0], f"Attention_{index}/out")
            for part, layer in enumerate((block.to_q, block.to_k, block.to_v)):
                fill(layer, f"Attention_{index}/qkv", part)

"""The pretrained networks: their weights, from the Hugging Face hub or a folder, and features."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import filters
from jax_anomaly.errors import UserError, reason
from jax_anomaly.methods.features import extractor
from jax_anomaly.methods.record import Images, Weights
from jax_anomaly.networks import dinov2, resnet
from jax_anomaly.runtime import hosts

VIT, CNN = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
# What the defaults were measured with. Other names get their main branch.
_REVISIONS = {
    VIT: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    CNN: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
_TENSORS = "model.safetensors"
_BUILT = {"model_type": "dinov2", "patch_size": dinov2.PATCH, "use_swiglu_ffn": False}
_PATCH_BESIDE_A_CNN = 22.4  # pixels of the input: the CNN sees the detail, at a third of the cost


def cnn_of(config: ConfigDict) -> str | None:
    """Where the CNN's weights are. `auto` downloads none beside a network of the user's own."""
    model = config.model
    if model.compare == "cosine":  # which compares DINOv2's features alone
        return None
    if model.cnn != "auto":
        return model.cnn
    return CNN if model.weights in (VIT, None) and not model.extractor else None


def load(config: ConfigDict, size: tuple[int, ...]) -> Weights:
    """The run's `vit` or `own` network, and its `cnn`. If one host cannot get them, all stop."""
    networks, cnn = {}, cnn_of(config)
    patch = _PATCH_BESIDE_A_CNN if cnn else dinov2.PATCH
    rows, columns = (max(round(side / patch), 1) for side in size[:2])

    def read() -> None:
        model = config.model
        if model.extractor:
            networks["own"] = extractor.load(model.extractor, size)
        elif model.weights:
            networks["vit"] = load_vit(model.weights, max(model.blocks), (rows, columns))
        if cnn:
            networks["cnn"] = load_cnn(cnn)

    hosts.each(read)
    return networks


def load_vit(source: str, blocks: int, patches: tuple[int, int]) -> Weights:
    """The parameters of DINOv2's first `blocks`. The others are not read."""
    with _tensors("model.weights", source, "config.json") as (tensor_fn, _, described):
        config = json.loads(described.read_bytes())
        width, depth = config.get("hidden_size", 0), config.get("num_hidden_layers", 0)
        built = _BUILT | {"num_attention_heads": max(width // dinov2.HEAD, 1)}
        if any(config.get(key, False) != value for key, value in built.items()):
            raise UserError(f"{source} is not DINOv2 small, base or large, without registers")
        if blocks > depth:
            raise UserError(f"{source} has {depth} blocks: lower model.blocks")
        return dinov2.from_transformers(tensor_fn, blocks, patches)


def load_cnn(source: str) -> Weights:
    with _tensors("model.cnn", source) as (tensor_fn, names):
        if "layer3.0.conv2.weight" not in names or "layer1.0.conv3.weight" in names:
            raise UserError(f"{source} is not a ResNet-18 or ResNet-34 with timm's names")
        return resnet.from_torchvision(tensor_fn, names)


def vit_tokens(config: ConfigDict, network: Weights, images: Images) -> list[Array]:
    """Unit vectors (b, rows, columns, d) from each of `model.blocks`."""
    rows, columns, _ = network["positions"].shape
    images = _in_colour(images, rows * dinov2.PATCH, columns * dinov2.PATCH)
    module = dinov2.DINOv2.of(network, jnp.dtype(config.model.dtype))
    tokens = module.apply({"params": network}, images)
    chosen = (jnp.asarray(tokens[block - 1], jnp.float32) for block in config.model.blocks)
    return [x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-12) for x in chosen]


def embed(config: ConfigDict, networks: Weights, images: Images) -> dict[str, Array]:
    """Features (b, rows, columns, parts, d), each on a grid of its own.

    `vit` has a part for each block. `cnn` has all three stages, averaged around each cell of 16
    pixels, and `fine` the first two, for each cell of 8. `own` is from `model.extractor`.
    """
    features = {}
    if "vit" in networks:
        features["vit"] = jnp.stack(vit_tokens(config, networks["vit"], images), -2)
    if "own" in networks:
        own = extractor.features(config.model.extractor, networks["own"], images)
        features["own"] = own[..., None, :]
    if "cnn" in networks:
        h, w = (max(round(side / resnet.STRIDE), 1) * resnet.STRIDE for side in images.shape[1:3])
        given = _in_colour(images, h, w)
        first, second, third = (
            x.astype(jnp.float32)
            for x in resnet.stages(networks["cnn"], given, jnp.dtype(config.model.dtype))
        )
        around = [_mean(first, 6, 4), _mean(second, 4, 2), _mean(third, 3, 1)]
        features["cnn"] = jnp.concatenate(around, -1)[..., None, :]
        features["fine"] = jnp.concatenate([_mean(first, 2, 2), second], -1)[..., None, :]
    return features


def _in_colour(images: Array, height: int, width: int) -> Array:
    """The images at that size, in grey or in three channels."""
    if images.shape[-1] not in (1, 3):
        images = images @ filters.colour_mix(images.shape[-1])
    return jax.image.resize(images, (images.shape[0], height, width, images.shape[3]), "linear")


def _mean(x: Array, window: int, stride: int) -> Array:
    """Means over square windows that are centred on cells of `stride`, with the edges repeated."""
    margin = (window - stride) // 2
    x = jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)), "edge")
    for axis in (1, 2):
        beyond = x.shape[axis] - window + 1
        shifts = [jax.lax.slice_in_dim(x, i, beyond + i, stride, axis) for i in range(window)]
        x = sum(shifts[1:], shifts[0]) / window
    return x


@contextmanager
def _tensors(setting: str, source: str, *others: str) -> Iterator[tuple[Any, ...]]:
    """A function from a tensor's name to its value, the names, and the paths of `others`."""
    import safetensors

    stored, *more = _locate(setting, source, (_TENSORS, *others))
    try:
        with safetensors.safe_open(stored, "numpy") as file:
            yield lambda name: file.get_tensor(name).astype(np.float32), set(file.keys()), *more
    except UserError:
        raise
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{source} cannot be read ({reason(error)}): fetch it again") from error


def _locate(setting: str, source: str, names: tuple[str, ...]) -> list[Path]:
    folder, listed = Path(source).expanduser(), " and ".join(sorted(names))
    if folder.exists() or source.startswith((".", "~", "/")):
        if not all((folder / name).is_file() for name in names):
            raise UserError(f"{setting}={source} must be a folder with {listed}")
        return [folder / name for name in names]
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(source, n, revision=_REVISIONS.get(source))) for n in names]
    except Exception as error:  # the hub's client and its HTTP library each have their own
        raise UserError(
            f"{setting}={source} is no folder, and cannot be downloaded ({reason(error)}): "
            f"give a folder with its {listed}, or use --method anoddpm, which downloads nothing"
        ) from error

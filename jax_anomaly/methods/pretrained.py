"""DINOv2's weights, from the Hugging Face hub or from a folder with the same two files."""

import json
from pathlib import Path

import numpy as np

from jax_anomaly.errors import UserError, reason
from jax_anomaly.methods.record import Weights
from jax_anomaly.networks import dinov2

_FILES = ("config.json", "model.safetensors")
_BUILT = {"model_type": "dinov2", "patch_size": dinov2.PATCH, "use_swiglu_ffn": False}


def load(source: str, blocks: int, size: int) -> Weights:
    """The parameters of the first `blocks`, for images of `size`. The others are not read."""
    import safetensors

    described, stored = _locate(source)
    try:
        config = json.loads(described.read_bytes())
        width, depth = config.get("hidden_size", 0), config.get("num_hidden_layers", 0)
        built = _BUILT | {"num_attention_heads": max(width // dinov2.HEAD, 1)}
        if any(config.get(key, False) != value for key, value in built.items()):
            raise UserError(f"{source} is not DINOv2 small, base or large, without registers")
        if blocks > depth:
            raise UserError(f"{source} has {depth} blocks: lower model.blocks")
        with safetensors.safe_open(stored, "numpy") as tensors:
            return dinov2.from_transformers(
                lambda name: tensors.get_tensor(name).astype(np.float32), blocks, size
            )
    except UserError:
        raise
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{source} cannot be read ({reason(error)}): fetch it again") from error


def _locate(source: str) -> list[Path]:
    folder = Path(source).expanduser()
    if folder.exists() or source.startswith((".", "~", "/")):
        if not all((folder / name).is_file() for name in _FILES):
            raise UserError(f"model.weights={source} must be a folder with {' and '.join(_FILES)}")
        return [folder / name for name in _FILES]
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(source, name)) for name in _FILES]
    except Exception as error:  # the hub's client and its HTTP library each have their own
        raise UserError(
            f"model.weights={source} is no folder, and cannot be downloaded ({reason(error)}): "
            f"give a folder with its {' and '.join(_FILES)}"
        ) from error

"""Spreading work over devices: `pmap` for scoring and sampling, a one-axis mesh for training."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array

from jax_anomaly import diffusion, noise
from jax_anomaly.errors import UserError


def over_devices(fn: Callable[[Any, Array], Any]) -> Callable[[Any, np.ndarray], Any]:
    """`fn(shared, images)` on every local device, with the images split between them."""
    return jax.pmap(fn, in_axes=(None, 0), devices=jax.local_devices())


def each_image(
    mapped_fn: Callable[[Any, np.ndarray], Any],
    shared: Any,
    images: Iterable[np.ndarray],
    batch_size: int,
) -> Iterator[Any]:
    """Each image's result from a function of `over_devices`, at `batch_size` per device.

    The last batch is padded and the padding dropped, so one program serves any number of images.
    The next batch is dispatched before a batch's results are read.
    """
    devices, images = jax.local_device_count(), iter(images)

    def dispatched() -> Iterator[tuple[int, Any]]:
        while real := list(itertools.islice(images, devices * batch_size)):
            batch = np.zeros((devices * batch_size, *real[0].shape), np.float32)
            batch[: len(real)] = real
            yield len(real), mapped_fn(shared, batch.reshape(devices, batch_size, *real[0].shape))

    for (count, result), _ in itertools.pairwise(itertools.chain(dispatched(), [(0, None)])):
        leaves, structure = jax.tree.flatten(jax.device_get(result))
        for index in range(count):
            yield jax.tree.unflatten(structure, [a[divmod(index, batch_size)] for a in leaves])


def on_local_devices(tree: Any) -> Any:
    """A copy on every local device, so that `over_devices` need not send it with each batch."""
    return jax.device_put(tree, NamedSharding(_mesh(jax.local_devices()), PartitionSpec()))


def pmap_sampler(
    apply_fn: Callable[[Any, Array, Array], Array],
    schedule: diffusion.Schedule,
    noise_fn: noise.NoiseFn,
    batch_size: int = 8,
) -> Callable[..., np.ndarray]:
    """`diffusion.reconstruct` over the local devices, for any number of images.

    Every image gets the same noise, so that its result depends on neither its position nor the
    number of devices. New weights, depths, step counts and image counts compile nothing.

    Args:
        apply_fn: `(params, x, t) -> predicted noise`.
        schedule: a `diffusion.Schedule`.
        noise_fn: `(key, shape, t) -> noise`.
        batch_size: images per device and call.

    Returns:
        `sampler(key, params, images, depth=250, steps=None)`, which gives a NumPy array.
    """

    @over_devices
    def reconstruct(shared: Any, images: Array) -> Any:
        key, params, depth, steps = shared
        denoise_fn = partial(apply_fn, params)
        return diffusion.reconstruct(
            key, denoise_fn, images, schedule, noise.shared(noise_fn), depth, steps
        )

    def sampler(
        key: Array, params: Any, images: ArrayLike, depth: int = 250, steps: int | None = None
    ) -> np.ndarray:
        diffusion.check_depth(schedule, depth, steps)
        batch = np.asarray(images, np.float32)
        if batch.ndim != 4:
            raise ValueError(f"images must be (b, h, w, c), not {batch.shape}")
        shared = on_local_devices((key, params, np.int32(depth), np.int32(steps or depth)))
        results = list(each_image(reconstruct, shared, batch, batch_size))
        return np.array(results, np.float32).reshape(batch.shape)

    return sampler


class DataParallel:
    """All devices of all hosts: the state is replicated and each batch is split."""

    def __init__(self, batch_size: int, accumulate: int = 1) -> None:
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        unit = len(devices) * accumulate
        if batch_size % unit:
            parts = f" x train.accumulate={accumulate}" if accumulate > 1 else ""
            raise UserError(
                f"train.batch_size={batch_size} does not divide over {len(devices)} devices"
                f"{parts}: use {-(-batch_size // unit) * unit}"
            )
        self.batch_size, mesh = batch_size, _mesh(devices)
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.split = NamedSharding(mesh, PartitionSpec("batch"))
        per_host = batch_size // jax.process_count()
        self.slots = range(jax.process_index() * per_host, (jax.process_index() + 1) * per_host)

    @classmethod
    def up_to(cls, batch_size: int) -> "DataParallel":
        """With the largest batch that fits, or else one image for each device."""
        return cls(max(batch_size // jax.device_count(), 1) * jax.device_count())

    def batch(self, local: np.ndarray) -> Array:
        """The global batch, from the rows in this host's `slots`."""
        return jax.make_array_from_process_local_data(self.split, local)

    def replicate(self, tree: Any) -> Any:
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self.replicated), tree)


def _mesh(devices: list[Any]) -> Mesh:
    return Mesh(np.array(devices), ("batch",), axis_types=(AxisType.Auto,))

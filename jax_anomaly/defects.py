"""Synthetic defects, made on device (Zavrtanik, Kristan and Skočaj 2021)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_anomaly import filters, noise

Images = Float[Array, "b h w c"]
_OBJECT_CONTRAST = 0.2


def corrupt(
    key: Array,
    images: Images,
    textures: Float[Array, "n h w c"],
    clean_share: float = 0.5,
    own_share: float = 0.0,
    min_opacity: float = 0.2,
    on_object: bool = False,
) -> tuple[Images, Bool[Array, "b h w"]]:
    """Blend a texture into each image inside a random mask. Outside it, nothing changes.

    Args:
        key: PRNG key.
        images: in [-1, 1].
        textures: to choose from, at the images' size.
        clean_share: the chance that an image is left as it is.
        own_share: the chance that the texture is the image itself, displaced: a fault of structure.
        min_opacity: the opacity is uniform from this to 1.
        on_object: keep the defects off a plain background.

    Returns:
        The corrupted images and their masks.
    """
    mask_key, choice_key, colour_key, shift_key, chance_key = jax.random.split(key, 5)
    count, height, width, _ = images.shape
    clean, own, opacity = jax.random.uniform(chance_key, (3, count, 1, 1))
    masks = perlin_masks(mask_key, (count, height, width)) & (clean >= clean_share)
    if on_object:
        masks &= objects(images)

    chosen = jnp.asarray(textures)[jax.random.randint(choice_key, (count,), 0, len(textures))]
    sources = jnp.where(own[..., None] < own_share, images, recolour(colour_key, chosen))
    # Between a sixteenth and a quarter of the image either way, so that it never matches itself.
    reach = jax.random.uniform(shift_key, (count, 2), minval=-1)
    shifts = (reach * 3 + jnp.sign(reach)) / 16 * jnp.array([[height, width]])
    sources = jax.vmap(_roll)(sources, shifts.astype(jnp.int32))
    opacity = min_opacity + (1 - min_opacity) * opacity[..., None]
    return jnp.where(masks[..., None], images + opacity * (sources - images), images), masks


def perlin_masks(key: Array, shape: tuple[int, int, int]) -> Bool[Array, "b h w"]:
    """Rotated Perlin noise with 1 to 32 cells along each axis, cut at 0.5."""
    count, height, width = shape
    cells_key, angle_key, seed_key = jax.random.split(key, 3)
    cells = 2.0 ** jax.random.randint(cells_key, (2, count, 1, 1), 0, 6)
    angle, *origin = jax.random.uniform(angle_key, (3, count, 1, 1), maxval=jnp.pi)
    y, x = jnp.arange(height)[None, :, None] / height, jnp.arange(width)[None, None] / width
    u = (x * jnp.cos(angle) - y * jnp.sin(angle)) * cells[0] + origin[0]
    v = (x * jnp.sin(angle) + y * jnp.cos(angle)) * cells[1] + origin[1]
    return noise.perlin(jax.random.bits(seed_key, (count, 1, 1), jnp.uint32), u, v) > 0.5


def recolour(key: Array, textures: Images) -> Images:
    """Apply a random 3 of 8 colour operations to each texture."""
    order_key, amount_key = jax.random.split(key)
    count, *_, channels = textures.shape
    amounts = jax.random.uniform(amount_key, (8, count, 1, 1, channels), minval=-1)
    operations = (
        lambda x, a: x + 0.3 * a[..., :1],  # brightness
        lambda x, a: x * (1 + 0.7 * a[..., :1]),  # contrast
        lambda x, a: x + 0.5 * a[..., :1] * (1 - x * x),  # gamma
        lambda x, a: x + 0.3 * a,  # tint
        lambda x, a: (x + 1) * (0.6 + 0.3 * a[..., :1]) - 1,  # shade
        lambda x, a: jnp.where(x > a[..., :1], -x, x),  # solarise
        lambda x, a: jnp.round(3 * x) / 3,  # posterise
        lambda x, a: -x,  # invert
    )
    ranks = jax.random.uniform(order_key, (8, count, 1, 1, 1)).argsort(0)
    for operation, rank, amount in zip(operations, ranks, amounts, strict=True):
        textures = jnp.where(rank < 3, operation(textures, amount), textures)
    return jnp.clip(textures, -1, 1)


def generated_textures(key: Array, shape: tuple[int, int, int, int]) -> Images:
    """Clouds, grain and marbled stripes in random colours, for when there are no photographs."""
    count, height, width, channels = shape

    def one(key: Array) -> Array:
        field_key, scale_key, colour_key = jax.random.split(key, 3)
        scale, roughness, turns, angle = jax.random.uniform(scale_key, (4,))
        period = max(height, width) / 2 ** (1 + 4 * scale)
        cloud = noise.simplex(field_key, (1, height, width, 2), 0, 4, 0.3 + roughness, period)[0]
        y, x = jnp.ogrid[:height, :width]
        ramp = (x * jnp.cos(6 * angle) + y * jnp.sin(6 * angle)) / period
        layers = [cloud[..., 0], jnp.sin(20 * turns * ramp + 5 * cloud[..., 1]) / 2, 0 * ramp + 1]
        grey, tint = jax.random.uniform(colour_key, (2, 3, channels), minval=-1)
        return jnp.clip(jnp.stack(layers, -1) @ (0.7 * grey[:, :1] + 0.25 * tint), -1, 1)

    return jax.vmap(one)(jax.random.split(key, count))


def objects(images: Images) -> Bool[Array, "b h w"]:
    """What differs from the mean colour of the corners, with its holes filled."""
    corners = images[:, :: images.shape[1] - 1, :: images.shape[2] - 1].mean((1, 2), keepdims=True)
    return filters.fill(jnp.abs(images - corners).max(-1) > _OBJECT_CONTRAST)


def _roll(image: Array, shift: Array) -> Array:
    start = (shift[0] % image.shape[0], shift[1] % image.shape[1], 0)
    return jax.lax.dynamic_slice(jnp.tile(image, (2, 2, 1)), start, image.shape)

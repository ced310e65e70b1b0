"""AnoDDPM: partial diffusion with simplex noise (Wyatt, Leach, Schmon and Willcocks 2022)."""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import diffusion, noise
from jax_anomaly.config import imports, rules
from jax_anomaly.errors import UserError
from jax_anomaly.methods import augment, comparison, descent, outlining
from jax_anomaly.methods.record import (
    Bounds,
    Canvas,
    Diffusion,
    Images,
    Method,
    Pictures,
    Scores,
    State,
    Weights,
)
from jax_anomaly.networks import initial
from jax_anomaly.networks.unet import UNet

_SCHEDULES = {"linear": diffusion.linear_schedule, "cosine": diffusion.cosine_schedule}
_PERIODS_PER_SIDE = {"small": 8, "paper": 4}
_SIDE = 64
_PAPER_DEPTH = 250
_SINGLE_DEPTH = 50


def defaults(preset: str) -> ConfigDict:
    config = ConfigDict(type_safe=False)
    config.data = {"size": None}
    config.model = {
        "denoiser": None,
        "width": 32,
        "multipliers": (1, 2, 2),
        "blocks": 1,
        "attention_levels": (),
        "heads": 2,
        "fold": 4,
        "resampling_blocks": False,
        "remat": False,
        "dtype": "float32",
    }
    config.noise = {"kind": "simplex", "period": None, "octaves": None, "persistence": 0.8}
    config.diffusion = {"schedule": "linear", "length": 1000, "max_depth": 800, "loss": "l1"}
    config.diffusion.focus = 0.9
    config.lesions = {"share": 0.0}
    config.train = {"steps": 3000, **descent.DEFAULTS, "optimizer": "muon"}
    config.train.dispatch_steps = 25
    config.augment = dict(augment.DEFAULTS)
    config.score = {"sampler": "single", "depth": None, "steps": 4, "draws": None}
    config.score.update(comparison.DEFAULTS)
    if preset == "paper":
        config.data.size = 256
        config.model.update(width=128, multipliers=(1, 1, 2, 2, 4, 4), blocks=2, fold=1)
        config.model.update(attention_levels=(3, 4, 5), resampling_blocks=True, dtype="bfloat16")
        config.diffusion.update(focus=0.0, loss="l2")
        config.train.update(steps=300_000, batch_size=1, checkpoint_every=5000, ema=0.9999)
        config.train.update(descent.PLAIN_ADAM, dispatch_steps=10)
        config.score.update(comparison.PLAIN, sampler="chain", checkpoint="last")
        config.augment.shift = 0.0
        config.threshold = {"value": 0.5}
        config.mask = {"follow_verdict": False}
    return config


def on_volumes(preset: str, is_ct: tuple[bool, ...]) -> dict[str, Any]:
    if preset == "paper":
        return {}
    varied = {} if any(is_ct) else {"augment.gain": 0.1, "augment.bias": 0.08}
    return varied | {
        "data.slices": 3,
        "lesions.share": 0.75,
        "train.steps": 5000 if len(is_ct) == 1 else 8000,
        "train.batch_size": 8,
        "augment.mirror": True,
        "score.residual": None,
        "score.blur": 8.0,
        "mask.peak_share": 0.45,
    }


RULES = {
    **descent.RULES,
    **augment.RULES,
    **comparison.RULES,
    "model.denoiser": rules.optional(imports.RULE),
    "model.width": rules.Rule(
        "an even number up to 16384", lambda v: rules.WIDTH.accepts(v) and v % 2 == 0
    ),
    "model.blocks": rules.whole(1, 32),
    "model.multipliers": rules.several(rules.between(0, 256), at_most=10),
    "model.attention_levels": rules.several(rules.whole(0), at_least=0),
    "model.dtype": rules.DTYPE,
    "noise.kind": rules.one_of("simplex", "gaussian"),
    "noise.period": rules.optional(rules.POSITIVE),
    "noise.octaves": rules.optional(rules.whole(1, 16)),
    "diffusion.schedule": rules.one_of(*_SCHEDULES),
    "diffusion.length": rules.whole(2, 10**5),
    "diffusion.focus": rules.FRACTION,
    "diffusion.loss": rules.one_of("l2", "l1", "hybrid"),
    "lesions.share": rules.FRACTION,
    "score.residual": rules.optional(comparison.RULES["score.residual"]),
    "score.sampler": rules.one_of("chain", "strided", "single"),
    "score.depth": rules.optional(rules.several(rules.whole(1))),
    "score.draws": rules.optional(rules.whole(0, 1024)),
}


def check(config: ConfigDict) -> None:
    learnt = config.diffusion.max_depth
    if not config.model.denoiser:
        rules.require_size(config.data.size, _unet(config).stride)
    if config.model.width % config.model.heads:
        raise UserError(f"model.heads={config.model.heads} must divide model.width")
    if learnt > config.diffusion.length:
        raise UserError(f"diffusion.max_depth={learnt} must not exceed diffusion.length")
    if (depth := max(_depths(config))) > learnt:
        raise UserError(
            f"score.depth={depth} is deeper than training goes (diffusion.max_depth={learnt}): "
            "lower the one or raise the other"
        )


def parts(config: ConfigDict) -> Diffusion:
    depth = max(_depths(config, "chain"))
    return Diffusion(*_functions(config), config.diffusion.max_depth, depth)


def init(key: Array, config: ConfigDict, images: Images) -> State:
    x = images[:1]
    x = outlining.inputs(x, config.data.slices) if config.lesions.share else x
    t = jnp.zeros(len(x), jnp.int32)
    noise, variables = initial.init_with_output(_network(config), key, x, t)
    if list(variables) != ["params"] or jnp.shape(noise) != x.shape:
        raise UserError(
            f"model.denoiser must keep only params and return its input's shape, {x.shape}"
            f": it keeps {', '.join(variables) or 'nothing'} and returns {jnp.shape(noise)}"
        )
    return descent.init(config.train, variables["params"])


def validate(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Array:
    apply_fn, schedule, noise_fn = _functions(config)
    (focus_key, loss_key), settings = jax.random.split(key), config.diffusion

    def denoising_fn(denoise_fn: diffusion.DenoiseFn, images: Array) -> Array:
        focused = jax.random.bernoulli(focus_key, settings.focus, images.shape[:1])
        depth = jnp.where(focused, max(settings.max_depth * 3 // 8, 1), settings.max_depth)
        return diffusion.loss(
            loss_key, denoise_fn, images, schedule, noise_fn, depth, settings.loss
        )

    if not config.lesions.share:
        return denoising_fn(partial(apply_fn, weights), images)
    network_fn, step = partial(_outputs, config, weights), _usual_depth(config, "single") - 1
    lesion_key = jax.random.fold_in(key, 2)
    loss = outlining.loss(lesion_key, config, network_fn, images, schedule, step, denoising_fn)
    return jnp.full(images.shape[:1], loss)


def score(
    key: Array, config: ConfigDict, weights: Weights, images: Images, bounds: Bounds = None
) -> Scores:
    """Compare the images with the mean of their reconstructions over depths and draws.

    A network that has learnt lesions gives their chance instead, unless a setting asks for a
    residual, a sampler, a depth or draws.
    """
    apply_fn, schedule, noise_fn = _functions(config)
    sampler, draws = config.score.sampler, config.score.draws
    asks_for = any(v is not None for v in (config.score.residual, config.score.depth, draws))
    if config.lesions.share and sampler == "single" and not asks_for:
        network_fn, step = partial(_outputs, config, weights), _usual_depth(config, sampler) - 1
        return outlining.score(network_fn, images, config.data.slices, schedule, step)
    if draws is None:
        draws = 0 if sampler == "single" else 1
    base_fn = noise.shared(noise_fn) if draws else noise.none
    steps = {"chain": None, "strided": config.score.steps, "single": 1}[sampler]
    depths, draws = jnp.asarray(_depths(config)), max(draws, 1)

    def add_one(index: Array, total: Array) -> Array:
        level, draw = jnp.divmod(index, draws)
        # Draws come in pairs of opposite sign, whose errors cancel to first order.
        pair_key, sign = jax.random.fold_in(key, index - draw % 2), 1 - 2 * (draw % 2)

        def signed_fn(key: Array, shape: Any, t: Any) -> Array:
            return sign * base_fn(key, shape, t)

        denoise_fn = partial(apply_fn, weights)
        return total + diffusion.reconstruct(
            pair_key, denoise_fn, images, schedule, signed_fn, depths[level], steps
        )

    count = len(depths) * draws
    reconstructions = jax.lax.fori_loop(0, count, add_one, jnp.zeros_like(images)) / count
    return comparison.compare(config.score, images, reconstructions, bounds)


def pictures(key: Array, config: ConfigDict, weights: Weights, images: Images) -> Pictures:
    apply_fn, schedule, noise_fn = _functions(config)
    t = max(_depths(config)) - 1
    noised = jnp.asarray(diffusion.add_noise(schedule, images, noise_fn(key, images.shape, t), t))
    denoised = diffusion.remove_noise(schedule, noised, apply_fn(weights, noised, jnp.int32(t)), t)
    return {"input": images, "noised": noised, "denoised": jnp.asarray(denoised)}


def preview(key: Array, config: ConfigDict, images: Images) -> Pictures:
    _, schedule, noise_fn = _functions(config)
    augment_key, noise_key = jax.random.split(key)
    varied = augment.apply(augment_key, config, images)
    field = noise_fn(noise_key, images.shape, 0)
    rows = {"input": images, "augmented": varied, "noise": field / (3 * field.std())}
    for share in (16, 8, 4, 2, 1):
        depth = max(config.diffusion.max_depth // share, 1)
        noised = diffusion.add_noise(schedule, varied, field, depth - 1)
        rows[f"depth {depth}"] = jnp.asarray(noised)
    return rows


def _functions(config: ConfigDict) -> tuple[Any, diffusion.Schedule, noise.NoiseFn]:
    def apply_fn(params: Weights, x: Array, t: Any) -> Array:
        return _outputs(config, params, x, jnp.broadcast_to(t, x.shape[:1]))[0]

    schedule = _SCHEDULES[config.diffusion.schedule](config.diffusion.length)
    if config.noise.kind == "gaussian":
        return apply_fn, schedule, noise.gaussian
    usual = (
        math.sqrt(math.prod(rules.sides(config.data.size or _SIDE)))
        / _PERIODS_PER_SIDE[config.preset]
    )
    noise_fn = partial(
        noise.simplex,
        octaves=config.noise.octaves or max(round(math.log2(usual)), 1),  # down to two pixels
        persistence=config.noise.persistence,
        period=usual if config.noise.period is None else config.noise.period,
    )
    if config.data.slices > 1:
        noise_fn = partial(_through_slices, noise_fn, config.data.slices)
    return apply_fn, schedule, noise_fn


def _through_slices(noise_fn: noise.NoiseFn, slices: int, key: Array, shape: Any, t: Any) -> Array:
    """One field for all slices of a slab, as an anomaly spans them too."""
    return jnp.tile(noise_fn(key, (*shape[:-1], shape[-1] // slices), t), slices)


def _outputs(config: ConfigDict, params: Weights, x: Array, t: Array) -> tuple[Array, Any]:
    """The predicted noise, and the logits of lesions if the network learns them."""
    apply_fn: Any = partial(_network(config).apply, {"params": params})
    if config.lesions.share:
        return outlining.outputs(apply_fn, config.data.slices, x, t)
    return apply_fn(x, t), None


def _network(config: ConfigDict) -> nn.Module:
    if not (name := config.model.denoiser):
        return _unet(config)
    network = imports.load(name)
    if callable(network) and not isinstance(network, nn.Module):
        try:
            network = network()
        except TypeError as error:
            raise UserError(f"model.denoiser={name} must need no arguments: {error}") from error
    if not isinstance(network, nn.Module):
        raise UserError(f"model.denoiser={name} must be a Flax Linen module, or make one")
    return network


def _unet(config: ConfigDict) -> UNet:
    settings = {key: value for key, value in config.model.items() if key != "denoiser"}
    return UNet(**settings | {"dtype": jnp.dtype(config.model.dtype)})


def _depths(config: ConfigDict, sampler: str | None = None) -> tuple[int, ...]:
    if config.score.depth is not None:
        return config.score.depth
    return (_usual_depth(config, sampler or config.score.sampler),)


def _usual_depth(config: ConfigDict, sampler: str) -> int:
    usual, settings = _SINGLE_DEPTH if sampler == "single" else _PAPER_DEPTH, config.diffusion
    return min(max(usual * settings.length // 1000, 1), settings.max_depth)


METHOD = Method(
    defaults=defaults,
    init=init,
    step=descent.step_on(validate),
    validate=validate,
    score=score,
    pictures=pictures,
    preview=preview,
    rules=RULES,
    check=check,
    traced=("score.depth", "score.steps", "noise.period"),
    diffusion=parts,
    canvas=lambda config: Canvas(_SIDE, _unet(config).stride, _SIDE, least_zoom=0.0),
    on_volumes=on_volumes,
    takes=("bounds",),
    augment=augment.apply,
    adjustable=("noise.", "model.dtype"),
)

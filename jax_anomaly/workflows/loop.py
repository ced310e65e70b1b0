"""The one training loop."""

import math
import signal
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import clu.metrics
import clu.parameter_overview
import jax
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from jax_anomaly import hosts, methods
from jax_anomaly.data.batches import pipeline
from jax_anomaly.errors import UserError
from jax_anomaly.methods.record import State
from jax_anomaly.workflows import checkpoints, keys, pictures, progress
from jax_anomaly.workflows.logs import TrainingLog
from jax_anomaly.workflows.run import Run
from jax_anomaly.workflows.sharding import DataParallel

Averages = dict[str, clu.metrics.Average]
BatchFn = Callable[[int], np.ndarray]  # a step -> this host's part of its batch


def steps_fn(config: ConfigDict, devices: DataParallel) -> Any:
    """The compiled training step: `(state, batches, count) -> (state, losses)`.

    It consumes the state, and takes a step on each of the first `count` batches. Several steps to
    a call spread the cost of dispatch, and on a CPU that of mapping scratch memory.
    """
    method = methods.get(config.method)

    @jax.jit
    def step(state: State, images: Array) -> tuple[State, Averages]:
        key = jax.random.fold_in(keys.of(config, "train"), state.step)
        state, losses = method.step(key, config, state, images)
        return state, {k: clu.metrics.Average.from_model_output(v) for k, v in losses.items()}

    def steps(state: State, batches: Array, count: Array) -> tuple[State, Averages]:
        def advance(index: Array, carried: tuple[State, Averages]) -> tuple[State, Averages]:
            state, losses = step(carried[0], batches[:, index])
            return state, _merge(carried[1], losses)

        names = step.eval_shape(state, batches[:, 0])[1]
        empty = {name: clu.metrics.Average.empty() for name in names}
        return jax.lax.fori_loop(0, count, advance, (state, empty))

    whole = devices.replicated
    shardings = {"in_shardings": (whole, devices.split, whole), "out_shardings": whole}
    return jax.jit(steps, donate_argnums=0, **shardings)  # type: ignore[call-overload]


def fit(
    run: Run,
    config: ConfigDict,
    devices: DataParallel,
    batch_fn: BatchFn,
    validation: list[Array],
    extras: dict[str, np.ndarray],
) -> None:
    """Train from the run's last checkpoint, or from nothing, up to `train.steps`.

    `extras` are further arguments of the method's `init`.
    """
    settings, saved = config.train, checkpoints.listed(run)
    start = saved[-1].step if saved else 0
    state = _initial_state(run, config, devices, devices.batch(batch_fn(0)), extras, start)
    steps, review = steps_fn(config, devices), _review_fn(config, devices, validation)

    def stacked(span: range) -> tuple[range, np.ndarray]:
        batches = [batch_fn(step) for step in span]
        return span, np.stack(batches + batches[:1] * (settings.dispatch_steps - len(span)), axis=1)

    batches = pipeline(list(_spans(settings, start)), stacked, ahead=2)
    with (
        _stop_requests() as stop,
        closing(TrainingLog(run, start)) as log,
        checkpoints.Writer(run) as writer,
        progress.bar(None, "training", settings.steps, "step", start) as bar,
    ):
        clock = _Clock(log.seconds_before)
        averages: Averages | None = None
        for span, images in clock.waiting_for(batches):
            state, losses = steps(state, devices.batch(images), np.int32(len(span)))
            # Waiting for the call before keeps the host one call ahead of the devices, no more.
            jax.block_until_ready(averages)
            averages, done = _merge(averages, losses) if averages else losses, span.stop
            bar.update(len(span))
            reviewing = done % settings.checkpoint_every == 0 or done == settings.steps
            logging = reviewing or done % settings.log_every == 0
            # Hosts must stop at the same step, and asking each other makes them wait.
            asking = logging or jax.process_count() == 1
            stopping = max(hosts.gather(stop())) if asking else 0
            if not (stopping or logging):
                continue
            figures = {name: float(a.compute()) for name, a in averages.items()}
            averages = None
            _require_finite(all(map(math.isfinite, figures.values())), run, done, writer)
            bar.set_postfix(loss=f"{figures['loss']:.4f}", refresh=False)
            if reviewing:
                figures["validation_loss"], picture = review(state.weights)
                log.picture(done, picture)
            log.add(done, clock.seconds(), figures | clock.rates(done - start))
            if reviewing or stopping:
                copy, loss = jax.tree.map(np.array, state), figures.get("validation_loss")
                leaves = jax.tree.leaves((copy, loss))
                _require_finite(all(np.isfinite(leaf).all() for leaf in leaves), run, done, writer)
                hosts.each(partial(writer.save, copy, loss))
            if stopping or done == settings.steps:
                hosts.each(writer.wait)
            if stopping:
                progress.note(f"stopped and saved at step {done}: run the command again to resume")
                raise KeyboardInterrupt if stopping == signal.SIGINT else SystemExit(0)


def _spans(settings: ConfigDict, start: int) -> Iterator[range]:
    """The steps of each call, which ends early where there is something to log or save."""
    while start < settings.steps:
        periods = (settings.dispatch_steps, settings.log_every, settings.checkpoint_every)
        end = min(settings.steps, *(start + period - start % period for period in periods))
        yield range(start, end)
        start = end


@jax.jit
def _merge(a: Averages, b: Averages) -> Averages:
    return {name: a[name].merge(b[name]) for name in a}


def _initial_state(
    run: Run,
    config: ConfigDict,
    devices: DataParallel,
    images: Array,
    extras: dict[str, np.ndarray],
    step: int,
) -> State:
    def init(images: Array, extras: dict[str, Array]) -> State:
        return methods.get(config.method).init(keys.of(config, "init"), config, images, **extras)

    if step:
        progress.note(f"resuming from step {step}")
        return devices.replicate(
            checkpoints.load_state(run, step, jax.eval_shape(init, images, {}))
        )
    state = jax.jit(init, out_shardings=devices.replicated)(images, devices.replicate(extras))
    overview = clu.parameter_overview.get_parameter_overview(state.weights, include_stats=False)
    run.write_bytes("parameters.txt", overview.encode() + b"\n")
    count = clu.parameter_overview.count_parameters(state.weights)
    progress.note(f"{config.method}: {count:,} parameters on {jax.device_count()} device(s)")
    return state


def _review_fn(
    config: ConfigDict, devices: DataParallel, validation: list[Array]
) -> Callable[[Any], tuple[float, np.ndarray]]:
    """Weights -> their validation loss and a picture, always with the same images and noise."""
    method = methods.get(config.method)

    def review(weights: Any, index: Array, images: Array) -> tuple[Array, dict[str, Array]]:
        key = jax.random.fold_in(keys.of(config, "validate"), index)
        few = images[:: -(-len(images) // 8)]
        if method.pictures:
            rows = method.pictures(key, config, weights, few)
        else:
            rows = {"input": few, "output": method.score(key, config, weights, few).reconstructions}
        return method.validate(key, config, weights, images).mean(), OrderedDict(rows)

    compiled = jax.jit(review, out_shardings=devices.replicated)

    def run_review(weights: Any) -> tuple[float, np.ndarray]:
        results = jax.device_get([compiled(weights, *batch) for batch in enumerate(validation)])
        return float(np.mean([loss for loss, _ in results])), pictures.grid(results[0][1])

    return run_review


def _require_finite(finite: bool, run: Run, step: int, writer: checkpoints.Writer) -> None:
    if not finite:
        writer.wait()
        saved = checkpoints.listed(run)
        kept = f"the checkpoint of step {saved[-1].step} is kept" if saved else "nothing was saved"
        raise UserError(
            f"the loss became NaN or infinite by step {step}, and {kept}: "
            "train again with a lower train.learning_rate"
        )


@contextmanager
def _stop_requests() -> Iterator[Callable[[], int]]:
    """Turn the first SIGTERM or Ctrl-C into a request, which the loop grants between steps."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    usual = {s: signal.getsignal(s) for s in (signal.SIGTERM, signal.SIGINT) if in_main}

    def request(number: int, _: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, usual[signal.SIGINT])

    for number in usual:
        signal.signal(number, request)
    try:
        yield lambda: received[0] if received else 0
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


class _Clock:
    """Training time, and how much of it went on waiting for data."""

    def __init__(self, before: float) -> None:
        self._before, self._started, self._waited = before, time.perf_counter(), 0.0
        self._mark = (0, self._started, 0.0)

    def waiting_for(self, batches: Iterator[Any]) -> Iterator[Any]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def seconds(self) -> float:
        return self._before + time.perf_counter() - self._started

    def rates(self, steps: int) -> dict[str, float]:
        """Since the last call."""
        previous, self._mark = self._mark, (steps, time.perf_counter(), self._waited)
        done, took, waited = (now - then for now, then in zip(self._mark, previous, strict=True))
        return {"steps_per_second": round(done / took, 2), "input_wait": round(waited / took, 4)}

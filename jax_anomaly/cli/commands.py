"""Each command calls one function and prints. Each imports only what it needs."""

import sys
from argparse import Namespace
from functools import partial
from typing import Any

from jax_anomaly.config import dotted
from jax_anomaly.errors import UserError
from jax_anomaly.runtime import hosts, paths
from jax_anomaly.runtime.encoding import printable


def demo(args: Namespace) -> None:
    from jax_anomaly.tools.demo import demo

    _print_summary(demo(args.workdir, args.set), f"{args.workdir}/evaluation")


def train(args: Namespace) -> int:
    from jax_anomaly.tools.categories import train_each
    from jax_anomaly.training.train import train

    train_fn = partial(
        train, method=args.method, preset=args.preset, config=args.config, overrides=args.set
    )
    if args.category is None:
        _print_model(train_fn(args.data, args.workdir))
        return 0
    status = 0
    for result in train_each(args.data, args.workdir, args.category, train_fn):
        if isinstance(result, Exception):
            status = complain(str(result))
        else:
            _print_model(result)
    return status


def evaluate(args: Namespace) -> None:
    from jax_anomaly.evaluation.evaluate import evaluate

    summary = evaluate(args.run, args.data, args.out, args.set, args.save, args.debug)
    _print_summary(summary, args.out or f"{args.run}/evaluation")


def predict(args: Namespace) -> int:
    from jax_anomaly.inference.predict import predict

    fixed = {} if args.threshold is None else {"threshold.value": args.threshold}
    outcome = predict(_load(args, fixed), args.inputs, args.out, args.save)
    _say(f"{outcome.anomalous} of {outcome.scored} anomalous: {args.out}/predictions.csv")
    return max(map(complain, outcome.errors), default=0)


def calibrate(args: Namespace) -> None:
    from jax_anomaly.inference.load import calibrate

    _print_model(calibrate(args.run, args.data, args.set))


def update(args: Namespace) -> None:
    from jax_anomaly.inference.update import update

    _print_model(update(args.run, args.good, args.bad, args.set, undo=args.undo))


def check(args: Namespace) -> int:
    from jax_anomaly.tools.check import check

    lines, problems = check(args.data, args.set)
    for line in (*lines, *(f"problem: {problem}" for problem in problems)):
        _say(line)
    _say(f"{len(problems) or 'no'} problem{'s' * (len(problems) != 1)} found")
    return 2 if problems else 0


def preview(args: Namespace) -> None:
    from jax_anomaly.settings import stated
    from jax_anomaly.tools.preview import preview
    from jax_anomaly.training.train import category_of

    recipe = stated(args.method, args.preset, args.config, args.set, *category_of(args.data))
    _say(preview(args.data, args.out, recipe))


def sweep(args: Namespace) -> None:
    from jax_anomaly.tools import sweep_diffusion, sweep_masks

    if args.steps is not None and (args.setting != "period" or args.steps < 0):
        raise UserError("--steps is for `sweep RUN period`, and must be at least 0")
    given = (args.run, args.setting, args.data, args.out, args.values, args.set)
    on_maps = args.setting in ("threshold", "postprocess")
    _say(sweep_masks.sweep(*given) if on_maps else sweep_diffusion.sweep(*given, args.steps))


def sample(args: Namespace) -> None:
    from jax_anomaly.tools.sample import sample

    _say(sample(_detector(args), args.out, args.count, args.steps, args.seed, args.temperature))


def compare(args: Namespace) -> None:
    from jax_anomaly.evaluation import printout
    from jax_anomaly.tools.compare import compare

    out = args.out or "comparison"
    for line in printout.comparison(compare(args.runs, out, args.data, args.set)):
        _say(line)
    _say(paths.absolute(out) / "report.html")


def bin(args: Namespace) -> None:
    from jax_anomaly.binning.bin import bin_files

    stated = dotted.from_file(args.config) if args.config else {}
    stated |= ({"preset": args.preset} if args.preset else {}) | args.set
    for path in bin_files(args.input, args.out, args.factor, args.workdir, stated):
        _say(path)


def animate(args: Namespace) -> None:
    from jax_anomaly.tools.sample import animate

    _say(animate(_detector(args), args.image, args.out))


def import_anoddpm(args: Namespace) -> None:
    from jax_anomaly.tools.import_anoddpm import import_anoddpm

    _print_model(import_anoddpm(args.file, args.workdir, args.set))


def prepare(args: Namespace) -> None:
    from jax_anomaly.tools.prepare import prepare

    counts = prepare(args.data, args.out, args.set)
    _say(f"{args.out}: " + ", ".join(f"{count} {part}" for part, count in counts.items()))


def export(args: Namespace) -> None:
    from jax_anomaly.tools.export import export

    _say(export(_load(args), args.out, args.shape, args.int8))


def complain(message: str) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return 2


def print_devices() -> None:
    """Say what computes, so that a fall back to the CPU is seen."""
    import jax

    _say(f"on {jax.device_count()} {jax.devices()[0].device_kind} device(s)")


def _say(text: object) -> None:
    if hosts.is_leader():
        print(printable(str(text)))


def _load(args: Namespace, more: dotted.Flat | None = None) -> Any:
    from jax_anomaly.inference.load import load

    return load(args.run, args.set | (more or {}))


def _detector(args: Namespace) -> Any:
    """The run's detector alone, for a command that needs no thresholds."""
    from jax_anomaly.run import detectors, folder

    return detectors.load_detector(folder.Run.open(args.run), args.set)[0]


def _print_model(model: Any) -> None:
    from jax_anomaly.inference.feedback import trade_off

    thresholds, spec = model.thresholds, model.detector.settings.thresholds
    table = trade_off(model.known, spec) if model.known else []
    _say(f"{model.run.path}: step {model.checkpoint.step}, pixel threshold {thresholds.pixel:.4g}")
    if table and spec.escape_rate is not None:
        _say(f"verdict threshold {thresholds.image:.4g}, for {spec.escape_rate:.1%} escapes")
    elif thresholds.image is not None:
        _say(
            f"verdict threshold {thresholds.image:.4g}, for {thresholds.false_alarm_rate:.1%} "
            f"false alarms, from {thresholds.calibrated_on} normal {thresholds.unit}(s)"
        )
    for line in table:
        _say(line)


def _print_summary(summary: dict[str, Any], out: str) -> None:
    from jax_anomaly.evaluation import printout

    for line in (*printout.evaluation(summary), paths.absolute(out) / "report.html"):
        _say(line)

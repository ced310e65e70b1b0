"""The commands and their arguments. It imports nothing heavy."""

import argparse
from typing import Any, NoReturn

from jax_anomaly import __version__

_DATA = (
    "a folder of normal images or volumes; a folder with train/good and test/KIND; "
    "a table (.csv); an .npy or .npz file; or tfds:NAME (see docs/data.md)"
)
_TEST_DATA = "a data set with labelled test images; default: the one that the run trained on"
_START = """to start:
  jax-anomaly train normal_images --workdir runs/mine
  jax-anomaly predict runs/mine new_images --out results

`jax-anomaly COMMAND --help` lists a command's arguments."""
_METHODS = (
    "features or anoddpm, between which the images decide by default; "
    "or draem, alocc, fanogan, pca, ppca, vae, rdae, or an installed one"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}: see `{self.prog} --help`\n")


def _height_and_width(text: str) -> tuple[int, int]:
    sides = text.split(",")
    if len(sides) != 2 or not all(side.strip().isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(f"{text} is not a height and a width, such as 480,640")
    return int(sides[0]), int(sides[1])


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="jax-anomaly",
        description="Learn what normal images look like, then find and outline what is not.",
        epilog=_START,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, does: str, on_run: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.")
        if on_run:
            sub.add_argument("run", metavar="RUN", help="a run folder, as `train --workdir` made")
        sub.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="change a setting (see docs/settings.md); may be repeated",
        )
        return sub

    def presets(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--preset", help="small (the default) suits a CPU; paper is the published recipe"
        )
        sub.add_argument(
            "--config", metavar="FILE", help="a Python file whose get_config() returns settings"
        )

    def recipe(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("data", metavar="DATA", help=_DATA)
        sub.add_argument("--method", help=_METHODS)
        presets(sub)

    def out(sub: argparse.ArgumentParser, default: str | None = None) -> None:
        hint = "the folder for the results" + (f"; default: {default}" if default else "")
        sub.add_argument("--out", metavar="DIR", required=not default, help=hint)

    sub = command("demo", "train, calibrate and evaluate on generated images")
    sub.add_argument(
        "--workdir", metavar="RUN", default="runs/demo", help="the run folder; default: runs/demo"
    )

    sub = command("train", "learn from normal images and set the thresholds, or resume")
    recipe(sub)
    sub.add_argument(
        "--workdir", metavar="RUN", required=True, help="the folder to keep the run in"
    )
    sub.add_argument(
        "--category",
        metavar="NAME|all",
        help="train on DATA/NAME into RUN/NAME, or on each product in DATA",
    )
    sub.add_argument(
        "--deterministic", action="store_true", help="on a GPU, repeat bit for bit, more slowly"
    )

    sub = command("evaluate", "measure a run on labelled images and write a report", on_run=True)
    sub.add_argument("data", metavar="DATA", nargs="?", help=_TEST_DATA)
    out(sub, "RUN/evaluation")
    count: dict[str, Any] = {"metavar": "N", "type": int, "default": 0}
    sub.add_argument(
        "--save", help="write maps, masks and panels of N images of each kind", **count
    )
    sub.add_argument("--debug", help="write debug panels of the N worst images", **count)

    sub = command("predict", "write verdicts, maps and masks for new images", on_run=True)
    sub.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or .csv tables")
    out(sub)
    sub.add_argument(
        "--threshold",
        metavar="X",
        type=float,
        help="mark the pixels whose map is above X, in place of the run's thresholds",
    )
    sub.add_argument(
        "--save",
        choices=("verdicts", "flagged", "all"),
        default="all",
        help="beside predictions.csv: nothing, or a map, a mask and a picture of the anomalous "
        "images, or of all (the default)",
    )

    sub = command("calibrate", "set the thresholds again, without training", on_run=True)
    sub.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="normal images that it did not train on; default: the last ones",
    )

    sub = command("update", "correct a run with parts that it judged wrongly", on_run=True)
    inputs: dict[str, Any] = {"metavar": "INPUT", "nargs": "+", "action": "extend"}
    sub.add_argument("--good", help="normal parts, such as false alarms", **inputs)
    sub.add_argument("--bad", help="defective parts, such as escapes", **inputs)
    sub.add_argument("--undo", action="store_true", help="take back the last update")

    sub = command("check", "say what a data set holds and what is wrong with it")
    sub.add_argument("data", metavar="DATA", help=_DATA)

    sub = command("preview", "draw a few training images as the network will get them")
    recipe(sub)
    out(sub)

    sub = command(
        "sweep", "plot the test figures against one setting; the run stays as it is", on_run=True
    )
    sub.add_argument(
        "setting",
        choices=("threshold", "postprocess", "depth", "period"),
        help="of the masks; or depth and period of AnoDDPM's noise",
    )
    sub.add_argument("data", metavar="DATA", nargs="?", help=_TEST_DATA)
    sub.add_argument(
        "--values",
        metavar="X",
        type=float,
        nargs="+",
        help="the values to try; for threshold, percentiles",
    )
    sub.add_argument(
        "--steps",
        metavar="N",
        type=int,
        help="for period: further training of a copy at each value; default: a fifth of the run's",
    )
    out(sub, "RUN/sweeps/SETTING")

    sub = command("sample", "generate images with a diffusion or other generative run", on_run=True)
    out(sub)
    sub.add_argument("--count", metavar="N", type=int, default=16, help="of images; default: 16")
    sub.add_argument(
        "--steps", metavar="N", type=int, help="for diffusion: network passes; default: every step"
    )
    sub.add_argument("--seed", metavar="N", type=int, default=0, help="default: 0")
    sub.add_argument(
        "--temperature",
        metavar="T",
        type=float,
        help="for other methods: scales the random codes; default: 1",
    )

    sub = command("compare", "measure several runs side by side")
    sub.add_argument("runs", metavar="RUN", nargs="+", help="run folders")
    sub.add_argument("--data", metavar="DATA", help="default: each run's own data")
    out(sub, "comparison")

    sub = command("bin", "shrink noisy images with a network trained on those images alone")
    sub.add_argument("input", metavar="INPUT", help="an image, a stack or a folder of these")
    sub.add_argument("--out", metavar="OUTPUT", required=True, help="the file or folder to write")
    sub.add_argument(
        "--factor",
        type=int,
        choices=(2, 4),
        help="to shrink each side by; default: 2, or the saved run's",
    )
    sub.add_argument(
        "--workdir",
        metavar="RUN",
        help="keep the trained network here, or use the one that is here",
    )
    presets(sub)

    sub = command("animate", "make a GIF of an image being noised and denoised", on_run=True)
    sub.add_argument("image", metavar="IMAGE", help="one image file")
    out(sub)

    sub = command("import-anoddpm", "turn a checkpoint of the original AnoDDPM code into a run")
    sub.add_argument("file", metavar="FILE", help="such as params-final.pt")
    sub.add_argument("--workdir", metavar="RUN", required=True, help="a new run folder")

    sub = command("prepare", "write a data set in the TFDS ArrayRecord format")
    sub.add_argument("data", metavar="DATA", help=_DATA)
    out(sub)

    sub = command("export", "write the model as one file that runs without this package", True)
    sub.add_argument(
        "--out", metavar="FILE", required=True, help="FILE.onnx, or any other name for jax.export"
    )
    sub.add_argument(
        "--shape",
        metavar="H,W",
        type=_height_and_width,
        help="of the frames; default: the usual one of the training files",
    )
    sub.add_argument("--int8", action="store_true", help="quantise an ONNX model, for speed")

    root.set_defaults(distributed=False, deterministic=False)
    for name in ("train", "calibrate", "evaluate", "predict"):
        commands.choices[name].add_argument(
            "--distributed", action="store_true", help="be one of several processes, as on a pod"
        )
    return root

"""One frame at a time in ONNX Runtime and OpenVINO: our exports beside anomalib's PatchCore.

    python -m benchmarks.line DATA RUN... --workdir runs/line [--peer PYTHON] [--frames N]

Each RUN is a finished run on DATA, and is exported with and without int8. PYTHON is an interpreter
that has anomalib, which exports its own models for the same frames. Their banks have the size that
DATA gives, but are random, as their weights are: they are only timed. They stay in the workdir.

Our time is from bytes to score, verdict, map and mask. Turning the bytes into the floats that
anomalib's models take is not timed. "Changed" counts the verdicts that differ from those of the
float32 file in ONNX Runtime. Our files refuse bf16, so only the peer is timed in it.
"""

import argparse
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_anomaly as ja
from benchmarks.parts import PEERS
from benchmarks.tables import markdown
from jax_anomaly.data import layouts, preprocess
from jax_anomaly.data.samples import GOOD
from jax_anomaly.metrics import Curve
from jax_anomaly.tools.export import export

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}

PATCHES, PEER_FRAMES = 32 * 32, 10
Runtime = Callable[[np.ndarray], Any]


def runtimes(path: Path, shape: tuple[int, ...], threads: int) -> Iterator[tuple[str, Runtime]]:
    """Each way to run the file on one frame of `shape`. Only one is alive at a time."""
    import onnxruntime
    import openvino

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    yield "ONNX Runtime", lambda frame: session.run(None, {name: frame})
    session = None
    core = openvino.Core()
    (model := core.read_model(path)).reshape(list(shape))
    for precision in ("f32", "bf16")[
        : 1 + ("BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"))
    ]:
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
        yield f"OpenVINO, {precision}", core.compile_model(model, "CPU", settings)


def timed(run_fn: Runtime, frames: np.ndarray, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's milliseconds, and its first two results. One thread is timed by its CPU."""
    clock, times, results = time.process_time if threads == 1 else time.perf_counter, [], []
    for frame in (frames[0], frames[-1], *frames):
        started = clock()
        found = run_fn(frame[None])
        times.append(1e3 * (clock() - started))
        results.append([found[0].item(), found[1].item()])
    return np.array(times[2:]), np.array(results[2:])


def peer_file(python: str, name: str, images: int, size: tuple[int, ...], workdir: Path) -> Path:
    backbone, share = PEERS[name]
    rows = int(images * PATCHES * share)
    folder = workdir / "{}-{}-{}x{}".format(backbone, rows, *size)
    if not (path := folder / "weights/onnx/model.onnx").exists():
        command = [python, Path(__file__).with_name("patchcore.py"), backbone, rows, *size, folder]
        subprocess.run([*map(str, command), "--export"], check=True, stdout=subprocess.DEVNULL)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--frames", type=int, default=40, help="at most so many test images")
    parser.add_argument("--threads", type=int, default=2)
    args, rows, fastest = parser.parse_args(), [], {}
    dataset = layouts.open_dataset(args.data)
    test = dataset.test[:: -(-len(dataset.test) // args.frames)]
    size, bad = (
        ja.load(args.runs[0]).detector.input_format.usual_size,
        np.array([s.kind != GOOD for s in test]),
    )
    size = size or dataset.train[0].read().shape[1:3]
    stacks = (preprocess.resize_all(sample.read().pixels, size) for sample in test)
    colour = np.concatenate([np.broadcast_to(stack, (1, *size, 3)) for stack in stacks]).round()

    def add(title: str, runtime: str, times: np.ndarray, *more: Any) -> None:
        rows.append([title, runtime, f"{np.median(times):.1f}", *more])
        fastest[title] = min(fastest.get(title, np.inf), np.median(times))

    for run in args.runs:
        model, verdicts = ja.load(run), None
        frames = colour[..., : model.detector.input_format.channels].astype(np.uint8)
        for title, int8 in ((run.name, False), (f"{run.name}, int8", True)):
            export(model, path := args.workdir / "ours.onnx", size, int8)
            for runtime, run_fn in runtimes(path, frames[:1].shape, args.threads):
                if "bf16" in runtime:
                    continue
                times, results = timed(run_fn, frames, args.threads)
                scores, found = results[:, 0], results[:, 1] > 0
                verdicts = found if verdicts is None else verdicts
                counts = (f"{found[own].sum()} of {own.sum()}" for own in (bad, ~bad))
                figures = (
                    f"{Curve.exact(scores, bad).auroc():.3f}",
                    *counts,
                    str((found != verdicts).sum()),
                )
                add(title, runtime, times, *figures)
    ours = dict(fastest)
    floats = np.ascontiguousarray(colour[:PEER_FRAMES].transpose(0, 3, 1, 2) / 255, np.float32)
    for name in PEERS if args.peer else ():
        path = peer_file(args.peer, name, len(dataset.train), size, args.workdir)
        for runtime, run_fn in runtimes(path, floats[:1].shape, args.threads):
            add(name, runtime, timed(run_fn, floats, args.threads)[0], *[None] * 4)
    print("{} frames of {} x {}, {} thread(s)\n".format(len(test), *size, args.threads))
    print(
        markdown(["model", "runtime", "ms", "AUROC", "detected", "false alarms", "changed"], rows)
    )
    if args.peer:
        ratios = [
            [title, *(f"{fastest[name] / ms:.1f}x" for name in PEERS)] for title, ms in ours.items()
        ]
        print("\n" + markdown(["each in its fastest runtime", *PEERS], ratios))


if __name__ == "__main__":
    main()

"""Runs the cases and prints the table. With --case, it is the process of one case."""

import argparse
import importlib
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import speed
from benchmarks.speed.cases import cases
from benchmarks.speed.work import Result
from benchmarks.tables import markdown

PACKAGES = ("jax", "flax", "torch", "diffusers", "numba", "opensimplex", "anomalib", "scikit-learn")
COLUMNS = (
    "work",
    "side",
    "median",
    "quartiles",
    "compile",
    "peak memory",
    "FLOP/s (of matrix rate)",
)
COLUMNS += ("time / ours", "differs by")


def in_this_process(function: str, scratch: str, arguments: str) -> None:
    side, name = function.split(".")
    module = importlib.import_module(f"benchmarks.speed.{side}")
    result = getattr(module, name)(Path(scratch), **json.loads(arguments))
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps(result | {"peak_bytes": module.device_memory() or host}))


def in_a_new_process(function: str, scratch: str, arguments: Any, seconds: float | None) -> Result:
    command = [sys.executable, "-m", "benchmarks.speed", "--case", function, scratch]
    # An empty cache, so that compile times are real; and one device, as the peers use.
    fresh = {"TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=scratch)}
    fresh["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        done = subprocess.run(
            [*command, json.dumps(arguments)],
            capture_output=True,
            text=True,
            timeout=seconds,
            env=os.environ | fresh,
        )
    except subprocess.TimeoutExpired:
        return {"failed": "out of time"}
    if done.returncode:
        return {"failed": (done.stderr.strip().splitlines() or ["killed"])[-1][:200]}
    return json.loads(done.stdout.splitlines()[-1])


def compare(row: Result, rows: list[Result]) -> Result:
    """A row's time and values against the first of its work, and its share of the matrix rate."""
    measured = [other for other in rows if "seconds" in other]
    ours = next(other for other in rows if other["work"] == row["work"])
    extra = {}
    if row is not ours and "seconds" in ours:
        extra["ratio"] = row["seconds"] / ours["seconds"]
        if "check" in row:
            theirs, mine = np.array(row["check"]), np.array(ours["check"][: len(row["check"])])
            extra["difference"] = float(np.abs(theirs - mine).max() / np.abs(mine).max())
    if row["flops"]:
        extra["rate"] = row["flops"] / row["seconds"]
        dtype = row["arguments"]["dtype"]
        for matrix in (other for other in measured if other["work"] == f"matrix {dtype}"):
            extra["share"] = extra["rate"] * matrix["seconds"] / matrix["flops"]
    return extra


def cells(row: Result) -> list[Any]:
    if "failed" in row:
        return [row["work"], row["side"], f"not measured: {row['failed']}", *[None] * 6]
    unit, scale = ("s", 1) if row["seconds"] >= 1 else ("ms", 1e3)
    low, high = (value * scale for value in row["quartiles"])
    return [
        row["work"],
        row["side"],
        f"{row['seconds'] * scale:.3g} {unit}",
        f"{low:.3g} to {high:.3g}" if row["calls"] > 1 else "one call",
        f"{row['compile_seconds']:.1f} s",
        None if row["work"].startswith("command") else f"{row['peak_bytes'] / 1e9:.2f} GB",
        f"{row['rate'] / 1e9:,.0f} G ({row['share']:.0%})" if "share" in row else None,
        f"{row['ratio']:.2f}" if "ratio" in row else None,
        f"{row['difference']:.0e}" if "difference" in row else None,
    ]


def machine() -> Result:
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    info = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.split(":")[1].strip() for line in info if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version()} | {p: installed.get(p) for p in PACKAGES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=speed.__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="works or sides that contain this")
    parser.add_argument("--minutes", type=float, help="stop by then, and list what was left")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.json"))
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        return in_this_process(*args.case)

    started, rows = time.monotonic(), []
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        device = in_a_new_process("ours.prepare", scratch, {}, None)
        if "failed" in device:
            sys.exit(device["failed"])
        header = machine() | {key: device[key] for key in ("platform", "device", "flops")}
        for case in cases(device["platform"], device["flops"]):
            if not any(word in f"{case.work}, {case.side}" for word in (*args.only, "matrix")):
                continue
            left = args.minutes and max(60 * args.minutes - (time.monotonic() - started), 1e-3)
            row = case._asdict() | in_a_new_process(case.function, scratch, case.arguments, left)
            rows.append(row)
            row |= {} if "failed" in row else compare(row, rows)
            print(*(cell for cell in cells(row) if cell), sep=" | ", file=sys.stderr)
            kept = [{key: value for key, value in row.items() if key != "check"} for row in rows]
            args.out.write_text(json.dumps(header | {"results": kept}, indent=2))
    print(json.dumps(header), markdown(COLUMNS, map(cells, rows)), args.out, sep="\n\n")


if __name__ == "__main__":
    main()

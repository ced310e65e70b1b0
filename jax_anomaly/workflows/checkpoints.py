"""Orbax checkpoints: the last, and the best by validation loss."""

import hashlib
import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_anomaly.errors import UserError, reason
from jax_anomaly.methods.record import State, Weights
from jax_anomaly.workflows.run import Run

_FOLDER = "checkpoints"
_NOTE = "checkpoints.json"


class Checkpoint(NamedTuple):
    """`id` tells these weights from any others, so that no threshold outlives them."""

    step: int
    id: str
    validation_loss: float | None


def listed(run: Run) -> list[Checkpoint]:
    """The complete checkpoints, oldest first."""
    if not (run.path / _NOTE).exists():
        return []
    noted = [Checkpoint(**entry) for entry in run.read(_NOTE)["checkpoints"]]
    return [entry for entry in noted if (run.path / _FOLDER / str(entry.step)).exists()]


def choose(saved: list[Checkpoint], which: str) -> Checkpoint:
    rated = [entry for entry in saved if entry.validation_loss is not None]
    if which == "last" or not rated:
        return saved[-1]
    return min(rated, key=lambda entry: (entry.validation_loss, -entry.step))


def load_weights(run: Run, step: int) -> Weights:
    return _load(run, step, "weights")["weights"]


def load_state(run: Run, step: int, like: State) -> State:
    stored = _load(run, step, "weights", "training")
    training = jax.tree_util.tree_map_with_path(
        lambda path, _: stored["training"][_name(path)], like.training
    )
    return State(jnp.int32(step), stored["weights"], training)


def copy(source: Run, target: Run, step: int) -> None:
    stored = _load(source, step, "weights", "training")
    with Writer(target) as writer:
        writer.save(State(jnp.int32(step), stored["weights"], stored["training"]), None)


class Writer:
    """Saves in the background, as NumPy arrays, which load on any number of devices.

    A checkpoint counts once it is in the note, and older ones go only after that. So a full disk
    or a kill at any moment leaves the earlier ones whole.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._saved = listed(run)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.wait()

    def save(self, state: State, validation_loss: float | None) -> None:
        """`state` must be on the host."""
        self.wait()
        self._pending = self._thread.submit(self._write, state, validation_loss)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, state: State, validation_loss: float | None) -> None:
        ocp, step, folder = _orbax(), int(state.step), self._run.path / _FOLDER
        parts = {"weights": state.weights}
        if leaves := jax.tree.leaves_with_path(state.training):
            parts["training"] = {_name(path): np.asarray(leaf) for path, leaf in leaves}
        self._prune()
        try:
            with _alone(ocp):
                ocp.save_checkpointables(folder / str(step), parts)
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            self._prune()
            raise UserError(
                f"cannot save a checkpoint in {folder} ({reason(error)}): earlier ones are "
                "intact; free some space and run the command again"
            ) from error
        saved = [*self._saved, Checkpoint(step, _content_id(state.weights), validation_loss)]
        saved = sorted({choose(saved, "best"), saved[-1]})
        self._run.write(_NOTE, {"checkpoints": [entry._asdict() for entry in saved]})
        self._saved = saved
        self._prune()

    def _prune(self) -> None:
        folder = self._run.path / _FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        wanted = {str(entry.step) for entry in self._saved}
        for entry in list(folder.iterdir()):
            if (
                re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", entry.name)
                and entry.name not in wanted
            ):
                entry.rmtree()


def _load(run: Run, step: int, *names: str) -> dict[str, Any]:
    ocp, folder = _orbax(), run.path / _FOLDER / str(step)
    try:
        with _alone(ocp):
            return ocp.load_checkpointables(
                folder,
                {name: None for name in names if name == "weights" or (folder / name).exists()},
            )
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise run.damaged(f"{_FOLDER}/{step}", error) from error


def _orbax() -> Any:
    from orbax.checkpoint import v1

    return v1


def _alone(ocp: Any) -> Any:
    """One host reads or writes without waiting for the others."""
    context, host = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host = host
    context.multiprocessing.active_processes = {host}
    return context


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":")


def _content_id(weights: Weights) -> str:
    content = hashlib.sha256()
    for leaf in jax.tree.leaves(weights):
        content.update(np.ascontiguousarray(leaf).data)
    return content.hexdigest()[:16]

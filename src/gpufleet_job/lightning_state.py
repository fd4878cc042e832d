"""Saves what Lightning leaves out of a checkpoint: running metrics, and its loggers' files."""

from __future__ import annotations

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


def metrics_of(trainer: Any, is_in_epoch: bool) -> dict[str, Any]:
    """Returns the last logged values and, within an epoch, what has been gathered for its end."""
    logged = _epoch_totals(trainer) if is_in_epoch else {}
    modules = trainer.lightning_module.named_modules() if is_in_epoch else ()
    return {
        "last": dict(trainer.callback_metrics),
        "totals": {key: dict(total.metric_state) for key, total in logged.items()},
        "modules": {n: dict(m.metric_state) for n, m in modules if hasattr(m, "metric_state")},
    }


def restore_metrics(trainer: Any, metrics: dict[str, Any]) -> None:
    trainer.callback_metrics.update(metrics["last"])
    for name, state in metrics["modules"].items():
        module = trainer.lightning_module.get_submodule(name)
        vars(module).update(state)
        module.to(module.device)


def add_epoch_totals(trainer: Any, metrics: dict[str, Any]) -> None:
    """Adds the epoch's earlier batches, once the first batch after a resume has been logged."""
    for key, total in _epoch_totals(trainer).items():
        meta = total.meta
        combine: Any = torch.add
        if meta.is_max_reduction or meta.is_min_reduction:
            combine = torch.maximum if meta.is_max_reduction else torch.minimum
        for name, earlier in metrics["totals"].get(key, {}).items():
            now = getattr(total, name)
            setattr(total, name, combine(earlier.to(now.device), now))


def _epoch_totals(trainer: Any) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results
    return {key: each for key, each in results.items() if each.is_tensor and each.meta.on_epoch}


def flush_loggers(trainer: Any) -> list[Any]:
    """Has the loggers write what they hold, and returns the versions of those that number them."""
    for logger in trainer.loggers:
        logger.save()
        if trainer.is_global_zero and type(logger).__name__ == "TensorBoardLogger":
            logger.experiment.flush()
    return [logger.version if _is_numbered(logger) else None for logger in trainer.loggers]


def reopen_loggers(trainer: Any, versions: Sequence[Any]) -> dict[int, str]:
    """Leads the loggers back to their folders, and returns the CSV files that they will delete."""
    tables = {}
    for number, (logger, version) in enumerate(zip(trainer.loggers, versions)):
        if version is not None and _is_numbered(logger):
            logger._version, logger._experiment = version, None
            table = Path(logger.log_dir, "metrics.csv")
            if type(logger).__name__ == "CSVLogger" and table.exists():
                tables[number] = table.read_bytes().decode()
    return tables


def continue_tables(trainer: Any, tables: dict[int, str]) -> None:
    for number, text in tables.items():
        writer = trainer.loggers[number].experiment
        Path(writer.metrics_file_path).write_bytes(text.encode())
        writer.metrics_keys = next(csv.reader(text.splitlines()), [])


def _is_numbered(logger: Any) -> bool:
    return hasattr(logger, "_get_next_version")


def relocate_best_models(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Updates the paths in a checkpoint, since Lightning forgets its best models if they move."""
    for callback in trainer.checkpoint_callbacks:
        state = checkpoint["callbacks"].get(callback.state_key, {})
        if old := state.get("dirpath"):
            new = callback.dirpath
            state.update(_relocated(state, old, new), dirpath=new)


def _relocated(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_relocated(k, old, new): _relocated(v, old, new) for k, v in value.items()}
    if isinstance(value, str) and value.startswith(old) and not os.path.lexists(value):
        return new + value[len(old) :]
    return value

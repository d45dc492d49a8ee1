"""The output directory: its lock, protection against overwriting, and its JSON files."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dab_detr import InputError, wrap_errors, write_atomically
from dab_tools.utils.distributed import RANK, all_gather

LogRecord = dict[str, Any]  # one line of log.jsonl

RUN_FILES = ["last.pt", "best.pt", "settings.json", "labels.jpg", "curves.png"]
EVALUATION_FILES = ["log.jsonl", "dataset.json", "results.json", "detections.jpg"]
EVALUATION_FILES += ["confusion.png", "precision_recall.png"]
LOCK_TIMEOUT_SECONDS = 2  # for a process that was just killed to release the lock


@contextmanager
def lock_output_directory(out: str, prefix: str = "train") -> Iterator[Path]:
    """Create and lock the directory `out` or, if that is empty, runs/PREFIX-DATE-TIME-PID."""
    directory = Path(out or f"runs/{prefix}-{time.strftime('%m%d-%H%M%S')}-{os.getpid()}")
    if not out and directory.exists():  # this process started another run in the same second
        directory = Path(f"{directory}-{time.time_ns()}")
    directory = all_gather(directory)[0]
    if RANK > 0:
        yield directory
        return

    created = [path for path in (directory, *directory.parents) if not path.exists()]
    lock = FileLock(directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {directory}. Choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error}") from error
    try:
        yield directory
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()
        with suppress(OSError):  # succeeds only if they are empty, as after a rejected command
            for path in created:
                path.rmdir()


def check_paths_absent(paths: Iterable[Path], advice: str = "Choose another --out.") -> None:
    existing = all_gather([path for path in paths if os.path.lexists(path)])[0]
    if existing:
        raise InputError(f"{existing[0]} exists. {advice}")


def check_training_directory(directory: Path, extra_files: Iterable[str] = ()) -> None:
    paths = [directory / name for name in (*RUN_FILES, *EVALUATION_FILES, *extra_files)]
    check_paths_absent(paths, "Choose another --out, or --resume the run in that directory.")


def check_evaluation_directory(directory: Path, extra_files: Iterable[str] = ()) -> None:
    """An evaluation may overwrite the files of earlier evaluations, and no others."""
    log = read_log(directory)
    has_only_evaluations = log and all("weights" in record for record in log)
    names = RUN_FILES if has_only_evaluations else [*RUN_FILES, *EVALUATION_FILES, *extra_files]
    check_paths_absent(directory / name for name in names)


def write_json(path: Path, content: object, indent: int | None = None) -> None:
    if RANK == 0:
        with write_atomically(path) as file:
            file.write(json.dumps(content, indent=indent).encode() + b"\n")


def write_dataset_report(directory: Path, report: dict[str, Any]) -> None:
    """Write dataset.json. That is also a common name for labels, so replace only a report."""
    path = directory / "dataset.json"
    if path.exists():
        with wrap_errors(f"Cannot replace {path}", OSError, ValueError):
            existing = json.loads(path.read_bytes())
        if not isinstance(existing, dict) or existing.keys() != report.keys():
            raise InputError(f"{path} exists and is not a dataset report. Rename or move it.")
    write_json(path, report, indent=2)


def read_log(directory: str | Path) -> list[LogRecord]:
    path = Path(directory, "log.jsonl")
    log = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], start=1):
        context = f"Line {number} of {path} is not a JSON object; delete that line"
        if line.strip():
            with wrap_errors(context, ValueError, TypeError):
                log.append(dict(json.loads(line)))
    return log


def append_log(directory: Path, record: LogRecord) -> None:
    if RANK == 0:
        lines = [json.dumps(entry) + "\n" for entry in [*read_log(directory), record]]
        with write_atomically(directory / "log.jsonl") as file:
            file.write("".join(lines).encode())

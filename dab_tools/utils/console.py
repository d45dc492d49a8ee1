"""Console output: messages, progress reporting, and one-line errors."""

import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from statistics import median

from tqdm import tqdm

from dab_detr import InputError
from dab_tools.utils.distributed import RANK

LOG_INTERVAL_SECONDS = 30  # between progress lines, when there is no terminal for a bar
ESTIMATE_MIN_SECONDS = 20  # of training, before the duration of the run is estimated
ESTIMATE_MIN_STEPS = 2
SECONDS_PER_HOUR = 3600
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
FIELD_REFERENCE = re.compile(r"`(\w+)(?:=(True|False))?`")  # `epochs` or `modulate=False`


def escape_text(text: str) -> str:
    """Escape control and unencodable characters, which names from a dataset may contain."""
    text = CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def log_message(line: str, every_process: bool = False) -> None:
    if RANK == 0 or every_process:
        # A closed terminal or pipe must not terminate the run.
        with suppress(OSError), tqdm.external_write_mode():
            print(escape_text(line), flush=True)


def format_examples(examples: Sequence[object], limit: int = 3) -> str:
    text = ", ".join(str(example) for example in examples[:limit])
    return text + (", ..." if len(examples) > limit else "")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_flag_value(name: str, value: object) -> str:
    """Return the command-line form of a setting, such as `--size 800` or `--no-mirror`."""
    if isinstance(value, bool):
        return format_flag(name if value else f"no_{name}")
    return f"{format_flag(name)} {value}"


@contextmanager
def exit_on_input_error(flag_names: Collection[str] = ()) -> Iterator[None]:
    """Exit with a one-line message on an InputError. Other exceptions keep their traceback.

    Errors name fields in backticks, for Python callers. Those in `flag_names` are printed as flags.
    """

    def format_field(match: re.Match[str]) -> str:
        name, value = match.groups()
        return format_flag_value(name, value != "False") if name in flag_names else match[0]

    try:
        yield
    except InputError as error:
        message = FIELD_REFERENCE.sub(format_field, str(error))
        raise SystemExit(escape_text(f"Error: {message}")) from None
    except KeyboardInterrupt as error:
        raise SystemExit(escape_text(f"Interrupted. {error}".strip())) from None
    except RuntimeError as error:
        if not re.search("(out of|allocate|enough) memory", str(error)):
            raise
        raise SystemExit(
            "Error: out of memory. Reduce --micro-batch, --workers or --size."
        ) from None


# ---- Progress ----


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (
        ("days", 24 * SECONDS_PER_HOUR),
        ("h", SECONDS_PER_HOUR),
        ("min", 60),
    ):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s"


def track_progress[T](jobs: Iterable[T], count: int, image_count: int = 0) -> Iterator[T]:
    """Yield the `count` jobs with a progress bar or, without a terminal, with periodic lines.

    `image_count` is the number of images in all jobs together, if it is known.
    """
    bar = tqdm(jobs, total=count, leave=False, disable=RANK > 0 or None)
    start_time = log_time = time.monotonic()
    for index, job in enumerate(bar):
        if bar.disable and index and time.monotonic() - log_time > LOG_INTERVAL_SECONDS:
            log_time = time.monotonic()
            total_seconds = (log_time - start_time) * count / index
            rate = f"{image_count / total_seconds:.1f} images/s, " if image_count else ""
            remaining = format_duration(total_seconds * (1 - index / count))
            log_message(f"inference: {index / count:.0%}, {rate}{remaining} remaining")
        yield job


class ProgressBar:
    """Training progress: a bar on a terminal, and periodic lines in a log file or a notebook."""

    def __init__(self, completed_steps: int, total_steps: int, advice: str) -> None:
        self.completed_steps = completed_steps
        self.total_steps = total_steps
        self.advice = advice  # appended to the estimate of a run that takes over an hour
        self.bar = tqdm(
            total=total_steps, initial=completed_steps, unit=" steps", disable=RANK > 0 or None
        )
        self.recent_seconds: list[float] = []  # of each step since the last progress line
        self.recent_image_count = 0
        self.log_time = time.monotonic()
        self.initial_seconds: list[float] | None = []  # of each step; None after the estimate

    def advance(self, description: str, seconds: float, image_count: int = 0) -> None:
        """Record one step, which took `seconds` and trained on `image_count` images."""
        self.completed_steps += 1
        self.bar.set_description(description, refresh=False)
        self.bar.update()
        if self.bar.disable:
            self.log_progress(description, seconds, image_count)
        self.log_estimate(seconds)

    def log_progress(self, description: str, seconds: float, image_count: int) -> None:
        self.recent_seconds.append(seconds)
        self.recent_image_count += image_count
        if time.monotonic() - self.log_time < LOG_INTERVAL_SECONDS:
            return

        elapsed = sum(self.recent_seconds)
        remaining = (self.total_steps - self.completed_steps) * elapsed / len(self.recent_seconds)
        log_message(
            f"step {self.completed_steps:,} of {self.total_steps:,}: {description}, "
            f"{self.recent_image_count / elapsed:.1f} images/s, "
            f"{format_duration(remaining)} remaining"
        )
        self.recent_seconds = []
        self.recent_image_count = 0
        self.log_time = time.monotonic()

    def log_estimate(self, seconds: float) -> None:
        """Print the expected duration once, early in the run, if it exceeds an hour."""
        if self.initial_seconds is None:
            return
        self.initial_seconds.append(seconds)
        samples = self.initial_seconds[1:]  # the first step includes compilation
        if len(samples) < ESTIMATE_MIN_STEPS or sum(samples) <= ESTIMATE_MIN_SECONDS:
            return

        self.initial_seconds = None
        remaining = (self.total_steps - self.completed_steps) * median(samples)
        if remaining > SECONDS_PER_HOUR:
            duration = format_duration(remaining)
            log_message(f"Estimated training time: {duration}. {self.advice}".strip())

    def close(self) -> None:
        self.bar.close()

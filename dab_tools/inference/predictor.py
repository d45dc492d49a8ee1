"""--predict: run a model on image and video files, and write drawings and detections.json.

Inputs are streamed in groups, so memory does not grow with their count. While the main thread runs
the model on one group, worker threads decode the next group and draw and encode the previous one.
"""

import glob
import json
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from dab_detr import (
    DABDETR,
    MAX_SIDE_RATIO,
    InputError,
    ResizedImage,
    TensorDict,
    input_shape,
    resize,
    wrap_errors,
)
from dab_tools.data.files import list_files
from dab_tools.data.images import (
    IMAGE_SUFFIXES,
    OUTPUT_SIGNATURE,
    ImageSize,
    decode_image,
    get_oriented_size,
    open_image_file,
    report_unreadable,
)
from dab_tools.data.prefetch import prefetch
from dab_tools.data.records import JsonObject
from dab_tools.hooks import get_hooks
from dab_tools.inference.video import Frame, VideoReader, check_pyav_installed, open_video_writer
from dab_tools.utils.console import format_examples, log_message, track_progress
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.distributed import RANK
from dab_tools.utils.output_directory import check_paths_absent
from dab_tools.visualization.drawing import (
    DRAWING_LONG_SIDE,
    fit_size,
    get_class_name,
    overlay_detections,
    write_jpeg,
)

# A file with one of these suffixes is reported if it is unreadable, even inside a directory.
STILL_SUFFIXES = (*IMAGE_SUFFIXES, ".heic", ".heif")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv")
LABEL_SUFFIXES = (".txt", ".xml", ".json")  # too numerous in a dataset to probe
ANIMATION_FORMATS = ("GIF", "PNG", "WEBP")

MAX_STEM_LENGTH = 50  # characters of an input's name in its output's name
GROUP_SIZE = 16  # images, among which those of equal shape are batched
MAX_DECODED_PIXELS = 40_000_000  # over all workers; a pixel takes up to 20 bytes during decoding
MIN_DRAWING_LONG_SIDE = 640  # smaller images are upscaled, so that the labels fit
REDUCING_GAP = 2  # Pillow's faster two-step downscaling
JSON_LIST_END = b"]\n"


def predict(
    model: DABDETR,
    patterns: list[str],
    output_directory: Path,
    device_config: DeviceConfig,
    threshold: float,
) -> None:
    """Run `model` on the files, directories and glob patterns in `patterns`."""
    sources = find_sources(patterns)
    images, videos = {}, {}  # by output path
    for index, source in enumerate(sources):
        stem = f"{index:04}_{source.path.stem[:MAX_STEM_LENGTH]}"  # unique even if names repeat
        if source.is_video:
            videos[output_directory / f"{stem}.mp4"] = source
        else:
            images[output_directory / f"{stem}.jpg"] = source
    json_path = output_directory / "detections.json"
    check_paths_absent([json_path, *images, *videos])
    if RANK > 0:  # under torchrun, only one process may append to the files
        return

    predictor = Predictor(model.eval(), device_config, threshold, json_path)
    try:
        predictor.predict_images(images)
        for output_path, source in videos.items():
            predictor.predict_video(source.path, output_path)
    finally:
        if predictor.image_count:
            log_message(
                f"Wrote {predictor.detection_count:,} detections for {predictor.image_count:,} "
                f"images or frames to {output_directory}"
            )
    report_unreadable(sorted(predictor.errors), len(sources), "the predictions")


# ---- Input files ----


class Source(NamedTuple):
    path: Path
    is_video: bool
    is_output: bool = False  # written by an earlier run or --predict
    pixel_count: int = 0  # of an image


def find_sources(patterns: list[str]) -> list[Source]:
    sources = []
    for pattern in patterns:
        path = Path(pattern)
        if path.is_dir():
            sources += scan_paths([path])
        elif path.exists():
            # An unrecognized file is opened as a video, which reports the error.
            sources.append(probe_video(path) or probe_image(path) or Source(path, is_video=True))
        elif "*" in pattern or "?" in pattern:  # quoted, unmatched, or from a Windows shell
            matches = glob.glob(pattern.replace("[", glob.escape("[")), recursive=True)
            if not matches:
                raise InputError(f"No file matches the pattern {pattern}.")
            sources += scan_paths(sorted(map(Path, matches)))
        else:
            raise InputError(f"{pattern} does not exist.")
    if not sources:
        raise InputError(f"No images or videos found in {format_examples(patterns)}.")
    return sources


def scan_paths(paths: list[Path]) -> list[Source]:
    """Return each image and video in `paths`, recursively, once. Skip our own output."""
    file_paths = []
    for path in paths:
        file_paths += [path / name for name in list_files(path)] if path.is_dir() else [path]
    sources = [
        probe_image(path) if path.suffix.lower() in STILL_SUFFIXES else probe_video(path)
        for path in dict.fromkeys(file_paths)
    ]
    return [source for source in sources if source and not source.is_output]


def probe_image(path: Path) -> Source | None:
    """Read the header. Return None if neither the content nor the suffix is an image's."""
    with suppress(InputError), open_image_file(str(path)) as image:
        # The extra frames of an MPO, which is a camera's JPEG, are previews or depth maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            if image.format in ANIMATION_FORMATS:
                with suppress(InputError), closing(VideoReader(path)):
                    return Source(path, is_video=True)
            log_message(f"{path} has several frames; only the first is processed.")
        is_output = image.info.get("comment") == OUTPUT_SIGNATURE
        return Source(path, False, is_output, image.width * image.height)
    return Source(path, is_video=False) if path.suffix.lower() in STILL_SUFFIXES else None


def probe_video(path: Path) -> Source | None:
    """Read the header. Return None if neither the content nor the suffix is a video's."""
    has_video_suffix = path.suffix.lower() in VIDEO_SUFFIXES
    if has_video_suffix:
        check_pyav_installed(path)
    if path.is_file() and path.suffix.lower() not in STILL_SUFFIXES + LABEL_SUFFIXES:
        with suppress(InputError), closing(VideoReader(path)) as reader:
            return Source(path, True, reader.is_output)
    return Source(path, is_video=True) if has_video_suffix else None


# ---- The pipeline ----


class Sample(NamedTuple):
    """An image or a video frame, resized immediately after decoding."""

    model_input: ResizedImage
    image: Image.Image  # to draw on
    metadata: JsonObject  # the first fields of each of its records in detections.json
    jpeg_path: Path | None = None  # None for a video frame


@dataclass
class Predictor:
    model: DABDETR
    device_config: DeviceConfig
    threshold: float
    json_path: Path
    detection_count: int = 0
    image_count: int = 0  # including video frames
    errors: list[str] = field(default_factory=list)  # one for each unreadable file

    def predict_images(self, sources: dict[Path, Source]) -> None:
        """The keys of `sources` are the output paths."""
        config = self.model.config

        def load_sample(jpeg_path: Path) -> Sample | None:
            path = str(sources[jpeg_path].path)
            try:
                with open_image_file(path) as image:
                    size = get_oriented_size(image)
                    shape = input_shape(size, config)
                    long_side = min(max(*size, MIN_DRAWING_LONG_SIDE), DRAWING_LONG_SIDE)
                    decoded = decode_image(image, max(*shape, long_side) / max(size), config.white)
                    resized = resize_sample(decoded, size, shape, long_side)
            except InputError as error:
                self.errors.append(str(error))
                return None
            return Sample(*resized, {"file": path}, jpeg_path)

        max_pixel_count = max([1, *(source.pixel_count for source in sources.values())])
        workers = min(self.device_config.workers, MAX_DECODED_PIXELS // max_pixel_count)
        loader_config = replace(self.device_config, workers=workers)
        with closing(prefetch(load_sample, sources, loader_config)) as samples:
            self.process_samples(filter(None, track_progress(samples, len(sources), len(sources))))

    def predict_video(self, path: Path, output_path: Path) -> None:
        config = self.model.config

        def make_sample(indexed_frame: tuple[int, Frame]) -> Sample:
            index, (image, size, seconds) = indexed_frame
            long_side = min(max(image.size), DRAWING_LONG_SIDE)
            resized = resize_sample(image, size, input_shape(image.size, config), long_side)
            return Sample(*resized, {"file": str(path), "frame": index, "seconds": seconds})

        try:
            reader = VideoReader(path)
        except InputError as error:
            self.errors.append(str(error))
            return
        frames = reader.read_frames(max(round(config.size * MAX_SIDE_RATIO), DRAWING_LONG_SIDE))
        frame_count = reader.stream.frames  # 0 if the container does not declare it
        initial_image_count = self.image_count
        with (
            closing(reader),
            open_video_writer(output_path, reader.frame_rate) as write_frame,
            closing(prefetch(make_sample, enumerate(frames), self.device_config)) as samples,
        ):
            tracked = track_progress(samples, frame_count, frame_count) if frame_count else samples
            self.process_samples(tracked, write_frame)
        if self.image_count == initial_image_count:
            self.errors.append(f"{path}: no frame can be decoded")

    def process_samples(
        self,
        samples: Iterable[Sample],
        write_frame: Callable[[Image.Image, float], None] | None = None,
    ) -> None:
        """Detect, draw and write. On any exception, the submitted group is still written."""

        def write_group(group: list[Sample], detections: list[TensorDict]) -> None:
            drawings = draw_pool.map(self.draw_sample, group, detections)
            for sample, sample_detections, drawing in zip(group, detections, drawings):
                if write_frame:
                    write_frame(drawing, sample.metadata["seconds"])
                self.append_records(sample.metadata, sample_detections)

        run_model = get_hooks(type(self.model)).find
        batch_size = self.device_config.inference_batch_size
        workers = self.device_config.workers
        reader_config = replace(self.device_config, workers=min(workers, 1))
        iterator = iter(samples)
        groups = prefetch(lambda _: list(islice(iterator, GROUP_SIZE)), count(), reader_config)

        # One writer thread keeps the order. KeyboardInterrupt is raised only in the main thread,
        # so it cannot interrupt a write.
        previous_write: Future[None] | None = None
        with (
            closing(groups),
            ThreadPoolExecutor(max(workers, 1)) as draw_pool,
            ThreadPoolExecutor(1) as writer,
        ):
            for group in takewhile(len, groups):
                inputs = [sample.model_input for sample in group]
                with self.device_config.autocast():
                    detections = run_model(self.model, inputs, self.threshold, batch_size)
                if previous_write:
                    previous_write.result()
                previous_write = writer.submit(write_group, group, detections)
                if not workers:  # do not compete with a model that runs on the CPU
                    previous_write.result()
            if previous_write:
                previous_write.result()

    def draw_sample(self, sample: Sample, detections: TensorDict) -> Image.Image:
        """Return the drawing, and save it if `sample` is not a video frame."""
        height, width = sample.model_input.size
        classes = self.model.config.classes
        drawing = overlay_detections(sample.image, detections, (width, height), classes)
        if sample.jpeg_path:  # a new file, so the fsync of an atomic write would protect nothing
            with wrap_errors(f"Cannot write {sample.jpeg_path}", OSError):
                write_jpeg(drawing, sample.jpeg_path)
        return drawing

    def append_records(self, metadata: JsonObject, detections: TensorDict) -> None:
        columns = (detections[key].tolist() for key in ("labels", "scores", "boxes"))
        records = []
        for label, score, (x0, y0, x1, y1) in zip(*columns):
            name = get_class_name(label, self.model.config.classes)
            bbox = [x0, y0, x1 - x0, y1 - y0]
            records.append(metadata | {"class": name, "score": score, "bbox": bbox})
        with wrap_errors(f"Cannot write {self.json_path}", OSError):
            extend_json_list(self.json_path, records)
        self.detection_count += len(records)
        self.image_count += 1


def resize_sample(
    image: Image.Image, size: ImageSize, shape: tuple[int, int], long_side: int
) -> tuple[ResizedImage, Image.Image]:
    """Return a model input of `shape`, with boxes in pixels of `size`, and an image to draw on."""
    width, height = size
    drawing_size = fit_size(image.size, long_side)
    drawing = image.resize(drawing_size, Image.Resampling.BILINEAR, reducing_gap=REDUCING_GAP)
    return ResizedImage(resize(image, shape), (height, width)), drawing


def extend_json_list(path: Path, records: list[JsonObject]) -> None:
    """Append `records` in place, so that the file is valid JSON after every call."""
    if not path.exists():
        path.write_bytes(b"[" + JSON_LIST_END)
    end_offset = path.stat().st_size - len(JSON_LIST_END)
    text = "".join(f",\n{json.dumps(record)}" for record in records)
    if end_offset == len(b"["):
        text = text.removeprefix(",\n")

    def write_end(content: bytes) -> None:
        with path.open("r+b") as file:
            file.seek(end_offset)
            file.write(content + JSON_LIST_END)
            file.truncate()

    try:
        write_end(text.encode())
    except OSError:  # a full disk: discard the incomplete record
        write_end(b"")
        raise

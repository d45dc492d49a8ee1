"""Frame-by-frame video decoding and encoding, with the optional package PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from dab_detr import InputError, wrap_errors
from dab_tools.data.images import OUTPUT_SIGNATURE, ImageSize
from dab_tools.utils.console import log_message
from dab_tools.visualization.drawing import fit_size

if TYPE_CHECKING:
    import av

# FFmpeg also demuxes text, playlists and still images (the "*_pipe" formats) as video.
NON_VIDEO_FORMATS = {"tty", "bin", "xbin", "adf", "idf", "hls", "dash", "concat", "image2", "ico"}
DEFAULT_FRAME_RATE = 25
TIME_BASE = Fraction(1, 120_000)  # exact for common frame rates, including 30000/1001
# `colorspace` declares the matrix that the conversion from RGB uses.
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23", "colorspace": "smpte170m"}
# The MP4 is fragmented until it is closed, so it is playable even if the process is killed.
MUXER_OPTIONS = {
    "movflags": "hybrid_fragmented+delay_moov",
    "frag_duration": "1000000",  # microseconds
    "flush_packets": "1",
}


class Frame(NamedTuple):
    image: Image.Image  # as displayed: rotated, with square pixels, and possibly downscaled
    size: ImageSize  # in stored pixels, after rotation
    seconds: float  # since the start of the stream


def check_pyav_installed(path: Path) -> None:
    if not find_spec("av"):
        raise InputError(f"{path}: reading it as a video requires PyAV: pip install av")


class VideoReader:
    """The first video stream of a file. Raises InputError if PyAV finds none."""

    def __init__(self, path: Path) -> None:
        check_pyav_installed(path)
        import av

        formats = {name for name in av.formats_available if not name.endswith("_pipe")}
        if path.suffix.lower() not in (".mjpeg", ".mjpg"):
            formats.discard("mjpeg")  # it also matches a PDF or ZIP file that contains JPEGs
        options = {"format_whitelist": ",".join(formats - NON_VIDEO_FORMATS)}
        with wrap_errors(f"{path}: not a video, or damaged", av.FFmpegError):
            # An absolute path prevents FFmpeg from parsing a name with a colon as a URL.
            self.container = av.open(str(path.absolute()), container_options=options)
        streams = [
            stream
            for stream in self.container.streams.video
            if stream.codec_context and av.stream.Disposition.attached_pic not in stream.disposition
        ]
        if not streams:
            self.close()
            raise InputError(f"{path}: no decodable video stream")

        self.path = path
        self.stream = streams[0]
        self.stream.codec_context.thread_type = "AUTO"
        rate = self.stream.guessed_rate or self.stream.average_rate or DEFAULT_FRAME_RATE
        self.frame_rate = Fraction(rate.numerator, rate.denominator)
        self.is_output = self.container.metadata.get("comment") == OUTPUT_SIGNATURE.decode()

    def close(self) -> None:
        self.container.close()

    def read_frames(self, max_long_side: int) -> Iterator[Frame]:
        """Yield each decodable frame, downscaled if it exceeds `max_long_side`."""
        from av.video.reformatter import VideoReformatter

        reformatter = VideoReformatter()  # reused, because its initialization is slow
        pixel_aspect_ratio = float(self.stream.sample_aspect_ratio or 1)
        for frame, seconds in self.assign_timestamps(self.decode_frames()):
            size = frame.width, frame.height
            display_size = round(frame.width * pixel_aspect_ratio), frame.height
            width, height = fit_size(display_size, min(max_long_side, max(display_size)))
            image = Image.fromarray(
                reformatter.reformat(frame, width, height, "rgb24").to_ndarray()
            )
            for transpose in get_display_transposes(frame):
                image = image.transpose(transpose)
                if transpose == Image.Transpose.TRANSPOSE:
                    size = frame.height, frame.width
            yield Frame(image, size, seconds)

    def decode_frames(self) -> Iterator["av.VideoFrame"]:
        """Skip undecodable packets, and log a warning at the end if any data was lost."""
        from av import FFmpegError

        # `stream.frames` cannot detect truncation: it includes trimmed and dropped frames.
        indexed_count = len(self.stream.index_entries)
        packet_count = frame_count = 0
        is_damaged = False
        try:
            for packet in self.container.demux():
                is_damaged |= packet.is_corrupt  # a truncated file may end in an audio packet
                if packet.stream is not self.stream:
                    continue
                packet_count += packet.size > 0
                try:
                    frames = self.stream.decode(packet)
                except FFmpegError:
                    is_damaged = True
                    continue
                frame_count += len(frames)
                yield from frames
        except FFmpegError:  # the demuxer cannot continue
            is_damaged = True

        if frame_count and (is_damaged or packet_count < indexed_count):
            log_message(f"{self.path} is truncated or damaged: decoded {frame_count:,} frames.")

    def assign_timestamps(
        self, frames: Iterator["av.VideoFrame"]
    ) -> Iterator[tuple["av.VideoFrame", float]]:
        """Pair `frames` with strictly increasing times, in seconds since the stream's start."""
        is_avi = self.container.format.name == "avi"  # which stores only decoding timestamps
        start = None if is_avi else self.stream.start_time
        seconds = previous_seconds = -1 / self.frame_rate
        for frame in frames:
            timestamp = frame.dts if is_avi else frame.pts
            if timestamp is not None:
                start = timestamp if start is None else start
                seconds = self.stream.time_base * (timestamp - start)
            if seconds < 0 or seconds < previous_seconds + TIME_BASE:  # missing or out of order
                seconds = previous_seconds + 1 / self.frame_rate
            previous_seconds = seconds
            yield frame, float(seconds)


def get_display_transposes(frame: "av.VideoFrame") -> list[Image.Transpose]:
    """Return the operations that apply the frame's display matrix, such as a phone's rotation."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return []
    # The stored pixel (x, y) is displayed at (x, y) @ matrix.
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    x_direction, y_direction = matrix.sum(axis=0)
    is_required = {
        Image.Transpose.TRANSPOSE: abs(matrix[0, 1]) > abs(matrix[0, 0]),
        Image.Transpose.FLIP_LEFT_RIGHT: x_direction < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: y_direction < 0,
    }
    return [transpose for transpose in is_required if is_required[transpose]]


@contextmanager
def open_video_writer(
    path: Path, frame_rate: Fraction
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield `write_frame(image, seconds)`. The first frame creates the MP4 and sets its size."""
    import av
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()
    container = av.open(str(path.absolute()), "w", "mp4", container_options=MUXER_OPTIONS)
    container.metadata["comment"] = OUTPUT_SIGNATURE.decode()

    def write_frame(image: Image.Image, seconds: float) -> None:
        if not container.streams:
            width, height = (side + side % 2 for side in image.size)  # yuv420p needs even sides
            container.add_stream(
                "h264", frame_rate, ENCODER_OPTIONS, width=width, height=height, time_base=TIME_BASE
            )
        [stream] = container.streams.video
        encoder = stream.codec_context
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(image), "rgb24")
        frame = reformatter.reformat(frame, encoder.width, encoder.height, "yuv420p")
        frame.pts, frame.time_base = round(seconds / TIME_BASE), TIME_BASE
        with wrap_errors(f"Cannot write {path}", OSError):
            container.mux(stream.encode(frame))

    try:
        yield write_frame
    finally:
        with wrap_errors(f"Cannot write {path}", OSError), container:
            for stream in container.streams.video:
                container.mux(stream.encode(None))  # flush the encoder

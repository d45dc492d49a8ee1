"""--predict on videos."""

import os
import shutil
import sys
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dab_detr import detect, load
from dab_tools.inference.predictor import find_sources
from dab_tools.inference.video import VideoReader, open_video_writer
from tests.helpers import get_cli_error, run_cli
from tests.test_inference_predictor import (
    make_predict_flags,
    raise_in_second_group,
    read_detections,
    read_file_names,
)

av = pytest.importorskip("av")

FRAME_RATE = 10
MJPEG = {"codec": "mjpeg", "pix_fmt": "yuvj420p"}


@pytest.fixture
def flags(finished_run):
    return make_predict_flags(finished_run)


def draw_scene(index, size=(96, 64)):
    """Draw a red top-left corner and a white square whose position depends on `index`."""
    image = Image.new("RGB", size, (40, 90, 160))
    image.paste((200, 30, 30), (0, 0, 24, 16))
    image.paste("white", (2 * index, 30, 2 * index + 20, 50))
    return image


def write_video(
    path, timestamps=range(6), size=(96, 64), codec="h264", rotation=None, options=None, **fields
):
    """`timestamps` are in units of 1 / FRAME_RATE. `fields` are set on the encoder."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, FRAME_RATE, width=size[0], height=size[1])
        for name, value in fields.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_image(draw_scene(index, size))
            frame.pts, frame.time_base = timestamp, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def decode_images(path):
    with av.open(path) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def decode_times(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


def read_frames(path):
    with closing(VideoReader(Path(path))) as reader:
        return list(reader.read_frames(max_long_side=1000))


def read_timestamps(path):
    return [round(frame.seconds * FRAME_RATE, 3) for frame in read_frames(path)]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_frame_is_drawn_and_matches_detect(finished_run, flags, workers):
    write_video("clip.mp4", range(20))
    run_cli(*flags, "clip.mp4", f"--workers={workers}")
    detections = detect(load(finished_run), decode_images("clip.mp4"), threshold=0)
    for index, expected in enumerate(detections):
        records = [record for record in read_detections() if record["frame"] == index]
        scores, boxes = ([record[key] for record in records] for key in ("score", "bbox"))
        np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
        np.testing.assert_allclose(np.array(boxes)[:, :2], expected["boxes"][:, :2], atol=0.01)
        assert records[0]["seconds"] == pytest.approx(index / FRAME_RATE)

    drawings = decode_images("output/0000_clip.mp4")
    assert np.abs(np.asarray(drawings[0], float) - draw_scene(0)).mean() > 10
    with av.open("output/0000_clip.mp4") as container:
        [stream] = container.streams
        assert (stream.frames, stream.average_rate) == (20, FRAME_RATE)
        assert stream.duration * stream.time_base == 2


# ---- Timestamps ----


@pytest.mark.parametrize("name, encoder", [("a.mkv", {}), ("a.mp4", {}), ("a.avi", MJPEG)])
def test_a_variable_frame_rate_is_preserved(flags, capsys, name, encoder):
    write_video(name, [0, 1, 2, 30, 31, 100], **encoder)
    run_cli(*flags, name)
    expected = pytest.approx([0, 0.1, 0.2, 3, 3.1, 10])
    assert decode_times("output/0000_a.mp4") == expected
    assert sorted({record["seconds"] for record in read_detections()}) == expected
    assert "damaged" not in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["ts", "m2ts", "flv", "3gp", "h264", "avi"])
def test_any_container_is_a_video_with_timestamps_from_zero(suffix, capsys):
    write_video(f"clip.{suffix}", range(12))
    assert [source.is_video for source in find_sources([f"clip.{suffix}", "."])] == [True, True]
    assert read_timestamps(f"clip.{suffix}") == list(range(12))
    assert not capsys.readouterr().out


def test_timestamps_keep_increasing_in_concatenated_streams():
    write_video("part.ts")
    Path("clip.ts").write_bytes(2 * Path("part.ts").read_bytes())
    assert read_timestamps("clip.ts") == list(range(12))


@pytest.mark.parametrize("gop_size", [3, 100])
def test_an_mp4_trimmed_by_an_edit_list_is_not_damaged(gop_size, capsys):
    write_video("clip.mp4", range(-10, 8), gop_size=gop_size)
    assert read_timestamps("clip.mp4") == list(range(8))
    assert not capsys.readouterr().out


def test_a_video_that_starts_after_its_audio_has_timestamps_from_zero(capsys):
    with av.open("clip.mkv", "w") as container:
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        video = container.add_stream("h264", FRAME_RATE, width=96, height=64)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(audio.encode(silence))
        for index in range(6):
            frame = av.VideoFrame.from_image(draw_scene(index))
            frame.pts = index + 3
            container.mux(video.encode(frame))
        container.mux(video.encode())
    assert read_timestamps("clip.mkv") == list(range(6))
    assert not capsys.readouterr().out


# ---- Geometry ----


@pytest.mark.parametrize(
    "rotation, transpose",
    [
        ((90,), Image.Transpose.ROTATE_90),
        ((-90,), Image.Transpose.ROTATE_270),
        ((180,), Image.Transpose.ROTATE_180),
        ((0, True), Image.Transpose.FLIP_LEFT_RIGHT),
    ],
)
def test_the_display_matrix_is_applied(rotation, transpose):
    write_video("phone.mov", [0], rotation=rotation, pix_fmt="yuv444p")
    expected = draw_scene(0).transpose(transpose)
    [frame] = read_frames("phone.mov")
    assert frame.size == expected.size
    assert np.abs(np.asarray(frame.image, float) - expected).mean() < 3


@pytest.mark.parametrize("rotation, order", [(None, 1), ((90,), -1)])
def test_non_square_pixels_are_resampled_and_boxes_are_in_stored_pixels(
    finished_run, flags, rotation, order
):
    write_video("clip.mp4", [0], rotation=rotation, sample_aspect_ratio=Fraction(2))
    run_cli(*flags, "clip.mp4")
    assert decode_images("output/0000_clip.mp4")[0].size == (192, 64)[::order]
    [expected] = detect(load(finished_run), [read_frames("clip.mp4")[0].image], threshold=0)
    corners = np.array([record["bbox"][:2] for record in read_detections()])
    np.testing.assert_allclose(corners * (2, 1)[::order], expected["boxes"][:, :2], atol=0.01)


def test_a_large_frame_is_drawn_downscaled_and_boxes_are_in_its_own_pixels(flags):
    write_video("large.mp4", [0], size=(2048, 1024), rotation=(-90,))
    run_cli(*flags, "large.mp4")
    assert decode_images("output/0000_large.mp4")[0].size == (512, 1024)
    x, y, w, h = np.transpose([record["bbox"] for record in read_detections()])
    assert (x + w).max() <= 1024 < (y + h).max() <= 2048


def test_odd_sides_are_rounded_up_and_colors_are_preserved(flags):
    write_video("odd.mkv", size=(95, 63), codec="ffv1", pix_fmt="yuv444p10le")
    run_cli(*flags, "odd.mkv", "--threshold=1")
    drawing = decode_images("output/0000_odd.mp4")[0]
    assert drawing.size == (96, 64)
    assert drawing.getpixel((8, 6)) == pytest.approx((200, 30, 30), abs=6)


# ---- Input selection ----


def test_a_scan_finds_videos_and_skips_our_output_and_other_files(flags, shapes):
    write_video("a.MOV")
    shutil.copy(shapes / "val/0.png", "b.png")
    Path("readme.nfo").write_text("Some text\n" * 500)  # FFmpeg can render it as video
    draw_scene(0).save("report.pdf")
    Path("playlist.ffconcat").write_text("ffconcat version 1.0\nfile a.MOV\n")
    Path("script.ts").write_text("let x = 1;\n")
    for directory in ("first", "second"):
        run_cli(*flags, ".", "--out", directory)
        assert sorted(os.listdir(directory)) == ["0000_a.mp4", "0001_b.jpg", "detections.json"]
        assert read_file_names(directory) == ["b.png", "a.MOV"]


def test_a_raw_mjpeg_stream_is_a_video():
    write_video("clip.mjpeg", **MJPEG)
    assert len(read_frames("clip.mjpeg")) == 6


def test_a_named_image_without_a_suffix_is_not_a_video():
    draw_scene(0).save("image", "JPEG")
    assert [source.is_video for source in find_sources(["image"])] == [False]


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animated_image_is_a_video(flags, suffix):
    first, *others = map(draw_scene, range(3))
    first.save(f"clip.{suffix}", save_all=True, append_images=others, duration=[100, 500, 100])
    run_cli(*flags, f"clip.{suffix}")
    assert decode_times("output/0000_clip.mp4") == pytest.approx([0, 0.1, 0.6])


def test_a_file_that_is_not_a_video_is_rejected_without_output(flags):
    Path("clip.mp4").write_text("<html>Please log in</html>")
    assert "clip.mp4: not a video" in get_cli_error(*flags, "clip.mp4")
    assert not Path("output").exists()


@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts"])
def test_a_video_without_pyav_gives_the_install_command(flags, monkeypatch, name):
    write_video(name)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in get_cli_error(*flags, name)


# ---- Damage and interruption ----


def read_packet_ranges(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux()]


@pytest.mark.parametrize("name, extra_bytes", [("a.mp4", 0), ("a.mp4", 20), ("a.avi", 20)])
def test_a_truncated_video_is_reported_and_its_frames_are_read(capsys, name, extra_bytes):
    options = {"movflags": "faststart"} if name == "a.mp4" else None  # the index comes first
    write_video(name, range(30), options=options, **MJPEG)
    offset, _ = read_packet_ranges(name)[12]
    os.truncate(name, offset + extra_bytes)
    assert read_timestamps(name) == list(range(12))
    assert "truncated or damaged: decoded 12 frames" in capsys.readouterr().out


def test_frames_after_a_damaged_packet_are_read(capsys):
    write_video("clip.mp4", range(9), **MJPEG)
    offset, size = read_packet_ranges("clip.mp4")[4]
    with open("clip.mp4", "r+b") as file:
        file.seek(offset)
        file.write(bytes(size))
    assert read_timestamps("clip.mp4") == [0, 1, 2, 3, 5, 6, 7, 8]
    assert "damaged: decoded 8 frames" in capsys.readouterr().out


def test_a_video_without_a_decodable_frame_is_rejected_without_output(flags):
    write_video("clip.mp4", options={"movflags": "faststart"}, **MJPEG)
    os.truncate("clip.mp4", read_packet_ranges("clip.mp4")[0][0] + 20)
    assert "no frame can be decoded" in get_cli_error(*flags, "clip.mp4")
    assert not Path("output").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_keeps_a_playable_video_and_its_detections(flags, monkeypatch, workers):
    write_video("clip.mp4", range(80))
    raise_in_second_group(monkeypatch, KeyboardInterrupt)
    get_cli_error(*flags, "clip.mp4", f"--workers={workers}")
    assert decode_times("output/0000_clip.mp4") == pytest.approx(np.arange(16) / FRAME_RATE)
    assert {record["frame"] for record in read_detections()} == set(range(16))


def test_the_output_is_playable_before_it_is_closed():
    with open_video_writer(Path("open.mp4"), Fraction(FRAME_RATE)) as write_frame:
        for index in range(100):
            write_frame(draw_scene(index % 30), index / FRAME_RATE)
        assert decode_times("open.mp4")[:30] == pytest.approx(np.arange(30) / FRAME_RATE)

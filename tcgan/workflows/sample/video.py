"""Encoding frames as an animation that loops."""

import io
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

from PIL import Image

from tcgan.config.sampling import Video
from tcgan.errors import InputError
from tcgan.system.grids import OWN_MARK

_MOST_PIXELS_HELD = 2**29  # Pillow holds every frame until it writes
_LONGEST_SIDE = 8192
_FASTEST_GIF = 50  # viewers slow down a GIF whose frames are shorter


def check_video(video: Video, frames: int, width: int, height: int) -> None:
    """Refuse, before any frame is drawn, an animation that could not be written."""
    if video.video == "mp4" and not find_spec("av"):
        raise InputError("MP4 needs tcgan's video extra.", "Run: pip install av")
    if video.video == "gif" and video.fps > _FASTEST_GIF:
        raise InputError(f"A GIF shows at most {_FASTEST_GIF} frames a second.", "Use --video webp or mp4.")
    if max(width, height) > _LONGEST_SIDE:
        raise InputError(
            f"Frames of {width} × {height} px exceed {_LONGEST_SIDE}.", "Lower --size, or name fewer classes."
        )
    if video.video != "mp4" and frames * width * height > _MOST_PIXELS_HELD:
        raise InputError(
            f"{frames:,} frames of {width} × {height} px are too much for --video {video.video}.",
            "Use --video mp4, or lower --seconds, --fps or --size.",
        )


def encoded(frames: Iterator[Image.Image], count: int, video: Video) -> bytes:
    file = io.BytesIO()
    if video.video == "mp4":
        _write_mp4(frames, video.fps, file)
        return file.getvalue()
    # Each frame ends at the nearest time that the format can state, so that rounding does not add up.
    tick = 10 if video.video == "gif" else 1
    ends = [tick * round(1000 * frame / video.fps / tick) for frame in range(count + 1)]
    durations = [end - start for start, end in pairwise(ends)]
    options: dict[str, Any] = {"comment": OWN_MARK} if video.video == "gif" else {"xmp": OWN_MARK, "quality": 90}
    next(frames).save(file, video.video, save_all=True, append_images=frames, duration=durations, loop=0, **options)
    return file.getvalue()


def _write_mp4(frames: Iterator[Image.Image], fps: int, file: io.BytesIO) -> None:
    import av

    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("h264", fps, {"crf": "18"})
        for number, frame in enumerate(frames):
            even = frame.convert("RGB").crop((0, 0, frame.width // 2 * 2, frame.height // 2 * 2))
            if not number:  # the one pixel format that every player knows needs even sides
                stream.cctx.width, stream.cctx.height = even.size
                stream.cctx.pix_fmt = "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_image(even)))
        container.mux(stream.encode())

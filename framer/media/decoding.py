"""Demuxing, decoding and filtering of video files."""

import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import av
import av.filter
from av.container import InputContainer
from av.stream import Disposition

from framer.utils.errors import FramerError, format_error

logger = logging.getLogger(__name__)

ALLOWED_DEMUXERS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,ogg,gif,apng,webp_anim,mxf,nut,ivf,dv,h264,hevc,m4v,yuv4mpegpipe"
)
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's native decoders ignore alpha


def open_video(path: Path) -> InputContainer:
    """Open a video file. The allowlists stop a playlist with a video's suffix from opening other files or URLs."""
    try:
        options = {"protocol_whitelist": "file", "format_whitelist": ALLOWED_DEMUXERS}
        container = av.open(str(path.absolute()), container_options=options)
    except (av.FFmpegError, OSError) as error:
        cause = format_error(error) if isinstance(error, OSError) else "it is not a video, or it is damaged"
        raise FramerError(f"cannot read {path}: {cause}") from error
    if not _list_video_streams(container):
        container.close()
        raise FramerError(f"{path} has no video stream")
    return container


def get_video_stream(container: InputContainer) -> av.VideoStream:
    """Return the first video stream that has a decoder and is not cover art."""
    return _list_video_streams(container)[0]


def _list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    return [
        stream
        for stream in container.streams.video
        if stream.codec_context and Disposition.attached_pic not in stream.disposition
    ]


def decode_video(path: Path) -> Iterator[av.VideoFrame]:
    """Yield every decodable frame of the video at `path`."""
    with open_video(path) as container:
        stream = get_video_stream(container)
        yield from decode_packets(stream, demux_packets(container, stream), str(path))


def decode_packets(stream: av.VideoStream, packets: Iterable[av.Packet], name: str | None) -> Iterator[av.VideoFrame]:
    """Decode `packets`. Corrupt packets are skipped, and reported once with the video's `name` unless it is None."""
    decoder: Any = stream.codec_context
    metadata = {key.lower(): value for key, value in stream.metadata.items()}
    if metadata.get("alpha_mode") == "1":
        decoder = av.CodecContext.create(ALPHA_DECODERS.get(decoder.name, decoder.name), "r")
    if not decoder.is_open:
        decoder.thread_type = "SLICE"  # frame threading drops its queued frames at a corrupt packet
    last_error = None
    frame_count = 0
    for packet in chain(packets, [None]):  # None flushes the decoder
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            last_error = format_error(error)
            continue
        frame_count += len(frames)
        for frame in frames:
            frame.time_base = stream.time_base
            yield frame
    if name is None:
        return
    if not frame_count:
        raise FramerError(f"cannot read {name}: no frame can be decoded")
    if last_error:
        logger.warning("%s is damaged (%s): using the %d decodable frames", name, last_error, frame_count)


def demux_packets(container: InputContainer, *streams: av.stream.Stream) -> Iterator[av.Packet]:
    """Yield the non-empty packets of `streams`, or of all streams, up to the first demuxing error."""
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except av.FFmpegError as error:
        logger.debug("demuxing stopped before the end of the file: %s", format_error(error))


def apply_filters(
    frames: Iterable[av.VideoFrame], *filters: tuple[str, str], rate: Fraction | None = None
) -> Iterator[av.VideoFrame]:
    """Stream `frames` through a chain of FFmpeg `filters`, each given as (name, arguments).

    The filter graph is rebuilt whenever the frame size or pixel format changes. `rate` is the input frame rate.
    """
    for _, run in groupby(frames, lambda frame: (frame.width, frame.height, frame.format.name)):
        first = next(run)
        graph = av.filter.Graph()
        source = graph.add(
            "buffer",
            f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base={first.time_base}"
            f":colorspace={int(first.colorspace)}:range={int(first.color_range)}:frame_rate={rate or 0}",
        )
        nodes = [graph.add(name, arguments) for name, arguments in filters]
        graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
        for frame in chain([first], run, [None]):
            try:
                source.push(frame)
                while True:
                    yield graph.vpull()
            except av.BlockingIOError:  # the graph needs more input
                continue
            except av.EOFError:
                break

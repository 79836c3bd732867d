"""Decoding of selected frames of a video with PyAV."""

import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ocldata.errors import import_extra
from ocldata.sources.codecs.limit import check_size

# FFmpeg also reads playlists, which would let a member name files and URLs to open.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,ivf,nut,m4v,h264,hevc,gif,apng,yuv4mpegpipe"
_DURATION_TOLERANCE = 0.25  # Seconds.


class Clip:
    """A video's packets, indexed in display order. Demuxing costs less than decoding one frame.

    Frames are found by packet timestamps, so neither a stored frame count nor FFmpeg's seeking is needed.
    Every clip has its own decoder, which starts no threads.
    """

    def __init__(self, data: bytes, limit: int) -> None:
        self._av = import_extra("av", "video")
        self._limit = limit
        options = {"format_whitelist": _CONTAINERS}
        self._container = self._av.open(io.BytesIO(data), options=options)
        try:
            stream = self._container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ValueError("it has no video stream that can be decoded")
            self._decoder = stream.codec_context
            self._decoder.thread_count = 1
            width, height = self._decoder.width, self._decoder.height
            check_size(f"a frame of {width} x {height} pixels", width * height * 3, limit)
            self._packets = self._demux_packets(stream)
            self._times = self._get_display_times()
            self._frame_times = self._times or [frame.pts for frame in self._decode_packets(self._packets)]
            self._time_base, self._rate = stream.time_base, self._decoder.framerate or stream.average_rate
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._frame_times)

    def close(self) -> None:
        self._container.close()

    def get_timestamps(self) -> np.ndarray:
        """Return the seconds from the first frame to each. Without distinct timestamps, the frame rate is constant."""
        times = self._frame_times
        if None not in times and len(set(times)) == len(times):
            return (np.sort(times) - min(times)) * float(self._time_base)
        if not self._rate:
            raise ValueError("it has neither timestamps nor a frame rate, which fps needs")
        return np.arange(len(times)) / float(self._rate)

    def read(self, indices: Sequence[int], width: int | None = None, height: int | None = None) -> np.ndarray:
        """Return the frames at non-decreasing `indices` as upright uint8 `[T,H,W,3]`, resized if a size is given."""
        converter = self._av.video.reformatter.VideoReformatter()
        video, position = None, 0
        for frame in self._iterate_frames(list(dict.fromkeys(indices))):
            if frame.is_corrupt:
                raise ValueError(f"frame {indices[position]} is damaged")
            if video is None:
                quarter_turns = round(frame.rotation / 90)
                order = -1 if quarter_turns % 2 else 1
                source_height, source_width = (frame.height, frame.width)[::order]
                size = (height or source_height, width or source_width)
                shape = (len(indices), *size, 3)
                check_size(f"a video of shape {shape}", len(indices) * size[0] * size[1] * 3, self._limit)
                video = np.empty(shape, np.uint8)
                stored_height, stored_width = size[::order]
            interpolation = "BILINEAR" if (stored_height, stored_width) == (frame.height, frame.width) else "BICUBIC"
            rgb = converter.reformat(
                frame, stored_width, stored_height, "rgb24", interpolation=interpolation, threads=1
            )
            start, position = position, bisect_right(indices, indices[position])
            video[start:position] = np.rot90(rgb.to_ndarray(), quarter_turns)
        if video is None or position < len(indices):
            raise ValueError(f"frame {indices[position]} is damaged")
        return video

    def _demux_packets(self, stream: Any) -> list[Any]:
        packets, end = [], 0.0
        # Matroska does not flag truncation, but states its duration.
        stated_duration = "matroska" in self._container.format.name and self._container.duration
        for packet in self._container.demux():
            if packet.is_corrupt:
                raise ValueError("it is truncated or damaged")
            if stated_duration and packet.pts is not None:
                end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.size and packet.stream_index == stream.index:
                packets.append(packet)
        if (
            stated_duration
            and end + _DURATION_TOLERANCE + 1 / (stream.average_rate or 1) < stated_duration / self._av.time_base
        ):
            raise ValueError("it is truncated")
        return packets

    def _get_display_times(self) -> list[int]:
        """Return every frame's timestamp, or [] if the packets lack usable ones and frames must be counted."""
        times = [packet.pts for packet in self._packets if not packet.is_discard]
        if not times or None in times or len(set(times)) < len(times):
            return []
        first, ordered = self._packets[0], sorted(times)
        starts_midway = not first.is_keyframe or first.pts is None or first.pts > ordered[0]
        # AVI stores no display order, and VP8 has packets that show nothing.
        has_generated_times = self._decoder.has_b_frames and self._container.format.name == "avi"
        return [] if starts_midway or has_generated_times or self._decoder.name == "vp8" else ordered

    def _iterate_frames(self, indices: list[int]) -> Iterator[Any]:
        if not self._times:
            frames = zip(range(indices[-1] + 1), self._decode_packets(self._packets), strict=False)
            selected_indices = set(indices)
            yield from (frame for index, frame in frames if index in selected_indices)
            return
        times = [self._times[index] for index in indices]
        selected_times, found_count = set(times), 0
        for frame in chain(
            self._decode_from_keyframes(times, selected_times), self._decode_packets(self._packets, selected_times)
        ):
            if frame.pts == times[found_count]:
                yield frame
                found_count += 1
                if found_count == len(times):
                    return

    def _decode_from_keyframes(self, times: Sequence[int], selected_times: set[int]) -> Iterator[Any]:
        """Stops early at a "keyframe" that only begins a gradual refresh: such a video is decoded from its start."""
        for packets in self._find_packet_ranges(times):
            has_intra_frame = False
            for frame in self._decode_packets(packets, selected_times):
                has_intra_frame |= frame.pts == packets[0].pts and frame.pict_type == self._av.video.frame.PictureType.I
                if has_intra_frame:
                    yield frame
            if not has_intra_frame:
                return

    def _find_packet_ranges(self, times: Sequence[int]) -> list[list[Any]]:
        """Return the packet ranges that these frames depend on, each starting at a keyframe.

        The keyframe is chosen by display time: in an open GOP, frames shown before one depend on the previous one too.
        """
        positions = {packet.pts: position for position, packet in enumerate(self._packets)}
        keyframes = sorted(packet.pts for packet in self._packets if packet.is_keyframe and packet.pts is not None)
        spans: list[list[int]] = []
        for time in times:
            start, stop = positions[keyframes[bisect_right(keyframes, time) - 1]], positions[time] + 1
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], stop)
            else:
                spans.append([start, stop])
        return [self._packets[start:stop] for start, stop in spans]

    def _decode_packets(self, packets: Iterable[Any], selected_times: set[int] | None = None) -> Iterator[Any]:
        if self._decoder.is_open:
            self._decoder.flush_buffers()
        # In H.264, an unselected non-reference frame can be skipped. In HEVC it cannot.
        can_skip_frames = self._decoder.name == "h264"
        for packet in packets:
            if can_skip_frames:
                self._decoder.skip_frame = (
                    "DEFAULT" if selected_times is None or packet.pts in selected_times else "NONREF"
                )
            yield from self._decoder.decode(packet)
        yield from self._decoder.decode(None)

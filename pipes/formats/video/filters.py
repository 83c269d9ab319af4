"""Runs a frame through FFmpeg's filters or its scaler."""

from itertools import pairwise
from typing import cast

import av
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import Interpolation, VideoReformatter

# swscale fails on some values of these tags, though we ask it to convert neither.
_UNTAG = "setparams=color_primaries=unknown:color_trc=unknown"


def linked_filters(*chain: str) -> tuple[Graph, list[FilterContext]]:
    """Return a graph of filters in a row, and its nodes. It starts no threads that a fork could find running."""
    graph = Graph()
    if hasattr(graph, "threads"):  # older PyAV starts idle threads, which end with the graph
        graph.threads = 1
    nodes = [graph.add(*text.split("=", 1)) for text in chain]
    for node, following in pairwise(nodes):
        node.link_to(following)
    graph.configure()
    return graph, nodes


class Filters:
    """Applies a chain of filters, and reuses its graph until the frame format or the filters change."""

    def __init__(self) -> None:
        self._chain: tuple[str, ...] = ()
        self._graph: Graph | None = None  # its nodes do not keep it alive
        self._nodes: list[FilterContext] = []

    def apply(self, frame: av.VideoFrame, *filters: str) -> av.VideoFrame:
        """Return the filtered frame. Each filter is written "name=options", and must output one frame per input."""
        source = (
            f"buffer=video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
            f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
        )
        chain = (source, *filters, "buffersink")
        if chain != self._chain:
            self._graph, self._nodes = linked_filters(*chain)
            self._chain = chain
        self._nodes[0].push(frame)
        return cast(av.VideoFrame, self._nodes[-1].pull())


class Scaler:
    """Scales bicubically. Without the two extra flags, swscale halves the chroma resolution and rounds towards dark."""

    def __init__(self) -> None:
        self._filters, self._reformatter = Filters(), VideoReformatter()

    def scale(self, frame: av.VideoFrame, height: int, width: int, layout: str) -> av.VideoFrame:
        # Scaled separately, the two fields of an interlaced frame would stay striped at any size. Together they blend.
        by_field = frame.interlaced_frame and height == frame.height
        if not hasattr(Interpolation, "ACCURATE_RND"):
            # In older PyAV only the filter takes flags. It is less exact, since it ignores the chroma location.
            options = f"w={width}:h={height}:interl={int(by_field and height % 4 == 0)}:threads=1"
            scale = f"scale={options}:flags=bicubic+full_chroma_int+accurate_rnd"
            return self._filters.apply(frame, _UNTAG, scale, f"format={layout}")
        if frame.interlaced_frame and not by_field:
            frame = self._filters.apply(frame, "setfield=prog")
        flags = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
        return self._reformatter.reformat(frame, width, height, layout, interpolation=flags, threads=1)

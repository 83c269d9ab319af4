"""Running a frame through FFmpeg's filters and its scaler."""

from itertools import pairwise
from typing import cast

import av
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import Interpolation, VideoReformatter

# swscale refuses some of these tags, though we ask it to convert neither.
_UNTAG = "setparams=color_primaries=unknown:color_trc=unknown"


class Filters:
    """Keeps the graph for as long as the frames and the filters stay alike."""

    def __init__(self) -> None:
        self._chain: tuple[str, ...] = ()
        self._graph: Graph | None = None  # its nodes do not keep it alive
        self._nodes: list[FilterContext] = []

    def apply(self, frame: av.VideoFrame, *filters: str) -> av.VideoFrame:
        """Each filter is written "name=options", and gives a frame for a frame."""
        source = (
            f"buffer=video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
            f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
        )
        chain = (source, *filters, "buffersink")
        if chain != self._chain:
            graph = Graph()
            if hasattr(graph, "threads"):  # older PyAV starts idle threads, which end with the graph
                graph.threads = 1
            nodes = [graph.add(*text.split("=", 1)) for text in chain]
            for node, following in pairwise(nodes):
                node.link_to(following)
            graph.configure()
            self._chain, self._graph, self._nodes = chain, graph, nodes
        self._nodes[0].push(frame)
        return cast(av.VideoFrame, self._nodes[-1].pull())


class Scaler:
    """Bicubic. Without its other two flags, swscale halves the colour's resolution again and rounds towards dark."""

    def __init__(self) -> None:
        self._filters, self._reformatter = Filters(), VideoReformatter()

    def scale(self, frame: av.VideoFrame, height: int, width: int, layout: str) -> av.VideoFrame:
        # Scaled apart, the two fields of an interlaced frame would stay stripes at any size. Together they blend.
        apart = frame.interlaced_frame and height == frame.height
        if not hasattr(Interpolation, "ACCURATE_RND"):
            # In older PyAV only the filter takes flags. It is second best: it centres colour samples wherever they lie.
            options = f"w={width}:h={height}:interl={int(apart and height % 4 == 0)}:threads=1"
            scale = f"scale={options}:flags=bicubic+full_chroma_int+accurate_rnd"
            return self._filters.apply(frame, _UNTAG, scale, f"format={layout}")
        if frame.interlaced_frame and not apart:
            frame = self._filters.apply(frame, "setfield=prog")
        flags = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
        return self._reformatter.reformat(frame, width, height, layout, interpolation=flags, threads=1)

"""The limits: two processes that do only the unavoidable work, into buffers that they reuse.

For cold data, they only read the samples' ranges, on threads, with or without advising the kernel of a batch first.
For warm data, they read each sample's bytes into a batch-sized buffer, and draw the noise, cast or decode where the
job needs it. They parse no header, do no arithmetic, transposing or scaling, and hand nothing to a trainer.
"""

import contextlib
import functools
import io
import itertools
import math
import os
import random
import threading
import time

import av
import numpy as np
import torch
from PIL import Image

from .measure import Child
from .works import I2v, Mds, Mochi, Shards, Video


@functools.cache
def descriptor(path):
    return os.open(path, os.O_RDONLY)


class Half:
    def __init__(self, work, half, block):
        torch.set_num_threads(1)
        self.work, self.indices = work, list(range(half, work.samples, 2))
        self.block = torch.empty(block)
        self.block_bytes = self.block.view(torch.uint8).numpy().data
        steps = {Mochi: self.mochi, Shards: self.shards, I2v: self.i2v, Mds: self.mds, Video: self.video}
        self.step = next(step for kind, step in steps.items() if isinstance(work, kind))
        self.out = np.zeros((work.batch, {4: 16 << 20, 2: 1, 64: 802_824, 256: 16_392}[work.batch]), np.uint8)
        self.places = [row.data for row in self.out]
        self.halves = torch.from_numpy(self.out).view(torch.bfloat16) if work.batch == 4 else None
        self.noise = torch.empty(12 * 28 * 60 * 106)
        self.pixels = torch.zeros(480 * 720 * 3, dtype=torch.uint8)

    def epoch(self):
        random.shuffle(self.indices)
        step, batch = self.step, self.work.batch
        for number, index in enumerate(self.indices):
            step(index, number % batch)
        return len(self.indices)

    def through_block(self, path, offset, count, out=None):
        """Read `count` float32 values, and cast them into `out` if there is one."""
        for start in range(0, count, len(self.block)):
            length = min(len(self.block), count - start)
            os.preadv(descriptor(path), [self.block_bytes[: 4 * length]], offset + 4 * start)
            if out is not None:
                out[start : start + length].copy_(self.block[:length])

    def mochi(self, index, place):
        latent, caption = self.work.source.items[index]
        self.through_block(latent, 0, len(self.noise))  # mean and logvar, two bytes each
        self.halves[place, : len(self.noise)].copy_(self.noise.normal_())
        self.through_block(caption, 0, 256 * 4096, self.halves[place, len(self.noise) :])

    @functools.cached_property
    def rows(self):
        """For each sample: (descriptor, offset, start and end in its place) of each tensor."""
        found = []
        for spans in map(self.work.ranges, range(self.work.samples)):
            ends = itertools.accumulate(length for _, _, length in spans)
            found.append([(descriptor(p), at, end - n, end) for (p, at, n), end in zip(spans, ends, strict=True)])
        return found

    def shards(self, index, place):
        target = self.places[place]
        for number, offset, start, end in self.rows[index]:
            os.preadv(number, (target[start:end],), offset)

    @functools.cached_property
    def files(self):
        return list(map(self.work.files, range(self.work.samples)))

    def i2v(self, index, place):
        """The decoded pixels stay in Pillow; as many bytes are cast in their place."""
        *tensors, image = self.files[index]
        start = self.pixels.numel() * 4
        Image.open(io.BytesIO(image.read_bytes())).load()
        torch.from_numpy(self.out[place, :start]).view(torch.float32).copy_(self.pixels)
        for path in tensors:
            start += os.preadv(descriptor(path), [self.places[place][start:]], 0)

    def mds(self, index, place):
        (path, arrays), start = self.work.places[index], 0
        for offset, shape in arrays.values():
            self.through_block(path, offset, math.prod(shape), self.halves[place, start:])
            start += math.prod(shape)

    def video(self, index, place):
        """Every frame that another may refer to, and of the rest only the wanted ones."""
        with av.open(self.work.source.items[index][0]) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            packets = list(container.demux(stream))
            times = sorted(packet.pts for packet in packets if packet.pts is not None)
            wanted = {times[number] for number in np.linspace(0, len(times) - 1, 8).astype(int)}
            for packet in packets:
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                wanted -= {frame.pts for frame in packet.decode()}
            assert not wanted


class Limit:
    def __init__(self, work, kibibytes):
        self.halves = [Child(Half, work, half, kibibytes << 8) for half in range(2)]

    def epoch(self):
        for half in self.halves:
            half.send("epoch")
        return sum(half.wait() for half in self.halves)


class Reader:
    def __init__(self, samples, old, new, threads, advised):
        """Each thread advises the kernel of `advised` samples, and then reads them."""
        moved = functools.cache(lambda path: str(new / path.relative_to(old)))
        samples = [[(moved(path), *span) for path, *span in ranges] for ranges in samples]
        self.advised, step = advised, advised or 1
        self.groups = [samples[start : start + step] for start in range(0, len(samples), step)]
        self.buffers = [memoryview(bytearray(b"1" * (1 << 20))) for _ in range(threads)]

    def read(self, seconds):
        """The samples that are done at the end, or after `seconds`, and what that took."""
        start, done = time.perf_counter(), []

        def work(buffer):
            with contextlib.suppress(IndexError):
                while time.perf_counter() - start < seconds:
                    group = self.groups.pop()
                    for span in pieces(group, 128 << 10) if self.advised else ():
                        os.posix_fadvise(*span, os.POSIX_FADV_WILLNEED)
                    for number, offset, length in pieces(group, len(buffer)):
                        os.preadv(number, [buffer[:length]], offset)
                    done.append(len(group))

        threads = [threading.Thread(target=work, args=(buffer,)) for buffer in self.buffers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return sum(done), time.perf_counter() - start


def pieces(samples, size):
    for path, offset, length in itertools.chain.from_iterable(samples):
        for at in range(offset, offset + length, size):
            yield descriptor(path), at, min(size, offset + length - at)


def reading(samples, old, new, threads, advised, seconds):
    """Samples a second, each a list of ranges in the folder `old`, when they are read from its view `new`."""
    samples = random.sample(samples, len(samples))
    with contextlib.ExitStack() as stack:
        halves = [Child(Reader, samples[half::2], old, new, threads, advised) for half in range(2)]
        for half in halves:
            stack.callback(half.close)
        for half in halves:
            half.send("read", seconds)
        counts, times = zip(*(half.wait() for half in halves), strict=True)
    return sum(counts) / max(times)

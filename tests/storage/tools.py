import multiprocessing
import random

FORK = multiprocessing.get_context("fork")


def content(name, size=10_000):
    return random.Random(name).randbytes(size)


def write(folder, name, size=10_000):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data := content(name, size))
    return data


def entries(folder):
    return sorted(folder.rglob("*.entry"))


def used(folder):
    return sum(path.stat().st_size for path in entries(folder))


def flip(path, at=5000):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def run_all(*functions):
    """Each in a forked process, all at once. Returns their exit codes."""
    processes = [FORK.Process(target=function, daemon=True) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def read_rows(storage, file, offsets, length):
    """As a batch is read."""
    out = bytearray(len(offsets) * length)
    with storage.prefetch((file, offset, length) for offset in offsets):
        file.scatter(offsets, length, memoryview(out), range(0, len(out), length))
    return bytes(out)


def rows_of(data, offsets, length):
    return b"".join(data[offset : offset + length] for offset in offsets)

"""Layouts in Parquet."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from .maker import SampleWriter, inside


def fastvideo_parquet(root: Path, make: SampleWriter) -> Path:
    import pyarrow.parquet as pq

    shape, (length, width) = make.size((16, 3, 8, 12), (16, 20, 60, 104)), make.size((12, 16), (160, 4096))
    per_file = make.size(4, 8)
    for chunk, start in enumerate(range(0, make.samples, per_file)):
        records = []
        for number in range(start, min(start + per_file, make.samples)):
            text = make.noise(length // 2 + int(make.integers(length // 2)), width)
            record: dict[str, Any] = {"id": f"clip_{number:05}"}
            for name, tensor in {"vae_latent": make.latent(*shape), "text_embedding": text}.items():
                record[f"{name}_bytes"] = tensor.numpy().tobytes()
                record |= {f"{name}_shape": list(tensor.shape), f"{name}_dtype": "float32"}
            record |= {"file_name": f"clip_{number:05}.mp4", "caption": make.caption(number), "media_type": "video"}
            record |= {"width": 8 * shape[3], "height": 8 * shape[2], "num_frames": shape[1]}
            records.append(record | {"duration_sec": (4 * shape[1] - 3) / 16, "fps": 16.0})
        path = root / f"combined_parquet_dataset/worker_{chunk % 2}/data_chunk_{chunk}.parquet"
        pq.write_table(pa.Table.from_pylist(records), inside(path), compression="zstd")
    return root

"""Defines the Arrow type of a column whose cells are JSON text."""

import pyarrow as pa

JSON = pa.json_()


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)

"""The type of a column whose cells are JSON text."""

import pyarrow as pa


class _JsonType(pa.ExtensionType):  # type: ignore[misc]
    """Stands in for `pa.json_()`, which came with Arrow 19."""

    def __init__(self) -> None:
        super().__init__(pa.string(), "latentpipes.json")

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "_JsonType":
        return cls()


JSON = pa.json_() if hasattr(pa, "json_") else _JsonType()


def is_json(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "extension_name", None) == JSON.extension_name)

"""Apache Arrow."""

from convoyfl.codec.adapter import Adapter
from convoyfl.recovery.kinds import objects, stores

_DATA = ("Array", "ChunkedArray", "RecordBatch", "Table", "Buffer", "Scalar")
_TYPES = ("DataType", "Field", "Schema")


class Arrow(Adapter):
    kinds = {
        **{f"pyarrow.lib.{name}": objects.CONSTANT for name in _DATA + _TYPES},
        "pyarrow.parquet.core.ParquetFile": stores.Source(
            lambda file: objects.digest_of_pickle(file.metadata.to_dict())
        ),
    }


ADAPTER = Arrow()

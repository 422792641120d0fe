"""h5py."""

from collections.abc import Sequence
from typing import Any

from convoyfl.codec.adapter import Adapter
from convoyfl.recovery.kinds.base import Kind, cannot_be_saved
from convoyfl.recovery.kinds.files import fingerprint_of_file


class Hdf5(Kind):
    """A file, group or data set of h5py. Data sets often open theirs at the first read."""

    name = "h5py"
    is_handle = True
    is_output = True

    def flush(self, value: Any) -> Any:
        if value and value.file.mode != "r":
            value.file.flush()

    def fingerprint(self, value: Any) -> object:
        is_data = value and value.file.mode == "r"
        return fingerprint_of_file(value.file.filename) if is_data else None

    def arguments(self, value: Any) -> Sequence[Any]:
        if not value or value.file.mode != "r":
            raise cannot_be_saved(value)
        return [value.file.filename, value.name]

    def make(self, *arguments: Any) -> Any:
        import h5py

        path, name = arguments
        return h5py.File(path, "r") if name == "/" else h5py.File(path, "r")[name]


class H5py(Adapter):
    kinds = {"h5py._hl.base.HLObject": Hdf5()}


ADAPTER = H5py()

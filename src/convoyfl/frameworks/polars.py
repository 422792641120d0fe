"""polars."""

from convoyfl.codec.adapter import Adapter
from convoyfl.recovery.kinds import objects


class Polars(Adapter):
    kinds = {"polars.": objects.SEALED}


ADAPTER = Polars()

"""OmegaConf."""

from convoyfl.codec.adapter import Adapter

ADAPTER = Adapter()

"""The registry of libraries, and the ways to find the `Adapter` that knows a value or a name.

An adapter is imported only once its library is, or once a state names something of that library.
So no library is needed, or paid for, by a flow that does not use it.
"""

import importlib
import sys
from functools import cache, lru_cache

from convoyfl.codec.adapter import Adapter
from convoyfl.codec.classes import per_type

# The adapter `ADAPTER` in `convoyfl.frameworks.NAME` answers for these top-level packages.
LIBRARIES: dict[str, tuple[str, ...]] = {
    "python": (),  # the standard library, which is asked last about everything that is sent
    "arrow": ("pyarrow",),
    "flax": ("flax",),
    "h5py": ("h5py",),
    "hugging_face": ("transformers", "peft", "datasets", "tokenizers", "sentencepiece"),
    "jax": ("jax", "jaxlib", "ml_dtypes"),
    "keras": ("keras",),
    "lightgbm": ("lightgbm",),
    "lightning": ("lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"),
    "numpy": ("numpy",),
    "omegaconf": ("omegaconf",),
    "optax": ("optax",),
    "pandas": ("pandas",),
    "polars": ("polars",),
    "scipy": ("scipy",),
    "sklearn": ("sklearn",),
    "tensorflow": ("tensorflow",),
    "torch": ("torch",),
    "xgboost": ("xgboost",),
}

_HOME = "convoyfl.frameworks."


@cache
def adapter(library: str) -> Adapter:
    """Raises ImportError if the adapter needs its library, and that is not installed."""
    found: Adapter = importlib.import_module(_HOME + library).ADAPTER
    return found


def library_of(module: str) -> str | None:
    """The library that a module belongs to. An adapter's own modules count as its library's."""
    if module.startswith(_HOME):
        library = module.removeprefix(_HOME).partition(".")[0]
        return library if library in LIBRARIES else None
    package = module.partition(".")[0]
    return next((name for name, packages in LIBRARIES.items() if package in packages), None)


def is_way_in(module: str) -> bool:
    """Whether importing a library starts here: at its top-level package, or at its adapter."""
    return "." not in module.removeprefix(_HOME) and library_of(module) is not None


def library_in(stored_name: str) -> str | None:
    """The library with whose name a stored one starts, as "torch.tensor" and "torch dtype" do."""
    for library in LIBRARIES:
        rest = stored_name.removeprefix(library)
        if rest != stored_name and not rest[:1].isalnum():
            return library
    return None


@lru_cache(4096)
def of_module(module: str) -> tuple[Adapter, ...]:
    """The adapter of the module's library, if there is one."""
    library = library_of(module)
    return (adapter(library),) if library else ()


@per_type
def of_type(kind: type) -> tuple[Adapter, ...]:
    """Those of the libraries that a class derives from, the nearest first."""
    modules = (str(getattr(base, "__module__", "")) for base in kind.__mro__)
    return tuple(dict.fromkeys(found for module in modules for found in of_module(module)))


def imported() -> tuple[str, ...]:
    """The libraries that this process has imported."""
    return _imported(len(sys.modules))


@lru_cache(1)
def _imported(module_count: int) -> tuple[str, ...]:
    """Every round asks several times, so it is worked out again only after an import."""
    return tuple(
        library for library, packages in LIBRARIES.items() if any(map(sys.modules.get, packages))
    )


def in_use() -> list[Adapter]:
    """The adapters of the libraries that this process has imported."""
    return [adapter(library) for library in imported()]

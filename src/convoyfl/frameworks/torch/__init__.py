"""PyTorch.

`recipes` sends its tensors, and `compiled` and `quantized` the modules that need more than their
attributes. `local_recipes` copies tensors on one machine, and `kinds` restores objects after a
restart. The rest is here.
"""

import copy
import copyreg
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convoyfl.codec.adapter import Adapter, AllowList, Array, Bits, Extent, Parts, Switch
from convoyfl.codec.copying import deep_copy
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks.torch import compiled, local_recipes, quantized, recipes
from convoyfl.frameworks.torch.kinds import KINDS
from convoyfl.recovery.kinds.generators import mixed
from convoyfl.recovery.memory import Region, Span


class Torch(Adapter):
    tensors = ("torch.Tensor",)
    models = ("torch.nn.modules.module.Module", "torch.nn.parameter.Parameter")
    optimizers = ("torch.optim.optimizer.Optimizer",)
    data_sets = ("torch.utils.data.dataset.Dataset", "torch.utils.data.dataloader.DataLoader")

    # Sending

    allowed = AllowList(
        classes=r"torch\.(nn|optim|return_types)\.[\w.]+|torch\.utils\.hooks\.RemovableHandle",
        bases=("torch.nn.Module", "torch.optim.Optimizer", "torch.optim.lr_scheduler.LRScheduler"),
        callables=r"torch\.(Size|device)",
        values=(
            r"torch\.(nn\.functional|_C\._nn)\.\w+"
            r"|torch\.(relu|selu|celu|sigmoid|tanh|softmax|exp|log|abs)"
            r"|torch\.(add|sub|mul|true_divide|floor_divide|fmod|pow|matmul|clamp|[gl][te]|eq|ne)"
            r"|torch\.nn\.modules\.lazy\.LazyModuleMixin\._(infer_parameters|lazy_load_hook)"
            r"|torch\.optim\.(lr_scheduler|swa_utils)\.\w+\._\w*(scale_fn|anneal)\w*"
            r"|torch\.utils\.checkpoint\.checkpoint"
            r"|torch\.ao\.quantization\.quantize\._observer_forward(_pre)?_hook"
            r"|torch\.ao\.quantization\.qconfig\.\w+\.<locals>\.get_factory_kwargs\w+"
        ),
        modules=r"torch|torch\.(nn|optim|ao\.nn)(\.\w+)*|torch\.utils\.checkpoint",
    )
    constructors = {
        "torch.tensor": recipes.make_tensor,
        "torch.sparse": recipes.make_sparse,
        "torch.quantized": recipes.make_quantized,
        "torch.generator": recipes.make_generator,
        "torch.partial": recipes.make_partial,
        "torch.compiled": compiled.make_compiled,
        "torch.packed_linear": quantized.make_packed_linear,
        "torch.packed_embedding": quantized.make_packed_embedding,
        "torch.packed_cell": quantized.make_packed_cell,
        "torch.quantized_convolution": quantized.make_convolution,
        "torch.observer_factory": quantized.make_observer_factory,
    }

    def recipe(self, value: Any) -> Recipe | None:
        if _hides_attributes(value):
            new = copyreg.__newobj__  # type: ignore[attr-defined]
            return Recipe(new, (type(value),), _attributes_of(value), holds_objects=True)
        return (
            recipes.recipe_for(value) or compiled.recipe_for(value) or quantized.recipe_for(value)
        )

    def name_of(self, value: Any) -> str | None:
        if type(value) in _CONSTANTS:
            return str(value).removeprefix("torch.")
        if type(value) is FunctionType:  # some, such as `max_pool2d`, are made by another function
            is_functional = vars(torch.nn.functional).get(value.__name__) is value
            return value.__name__ if is_functional else None
        # The qualified name of `torch.relu` has a class in it that the module does not show.
        return value.__name__ if isinstance(value, BuiltinFunctionType) else None

    def admits(self, value: Any) -> bool:
        return type(value) in (torch.dtype, *_CONSTANTS)

    def takes_attributes(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and type(value).__module__ in _TENSOR_MODULES

    def source_arguments(self, value: Any) -> tuple[Any, ...] | None:
        return (str(value),) if type(value) is torch.device else None

    def source_of_tensor(self, value: Any) -> tuple[str, Array] | None:
        if not isinstance(value, torch.Tensor):
            return None
        try:
            return "torch.from_numpy", value.numpy()
        except (TypeError, RuntimeError):  # it has a gradient, or no equal in NumPy
            return None

    # Copying

    local_constructors = {
        "torch.storage": local_recipes.make_storage,
        "torch.view": local_recipes.make_view,
        "torch.kept_loss": local_recipes.make_kept_loss,
    }

    def local_recipe(self, value: Any) -> Recipe | None:
        return local_recipes.recipe_for(value)

    def local_reduced(self, value: Any, reduced: Any) -> Any:
        if isinstance(value, torch.optim.Optimizer):
            return (*reduced[:2], _attributes_of(value))
        if isinstance(value, torch.nn.Module) and _COUNTS_HOOKS_TWICE in sys.modules:
            state = reduced[2] if len(reduced) > 2 else None
            if type(state) is dict and state.get("_forward_hooks"):
                hooks = {"_forward_hooks": state["_forward_hooks"].copy()}
                return (*reduced[:2], state | hooks, *reduced[3:])
        return reduced

    def pickling_recipe(self, value: Any) -> Recipe | None:
        recipe = self.recipe(value)
        if recipe and recipe.state and isinstance(value, torch.Tensor):
            # Pickle would hand the attributes to `__setstate__`, which expects something else.
            return Recipe(local_recipes.with_attributes, recipe[:3])
        return recipe

    def prepare_copy(self, value: Any, memo: dict[int, Any], gradients: bool) -> None:
        def copied(parts: Mapping[str, Any]) -> dict[str, Any]:
            return {name: deep_copy(each, memo, gradients) for name, each in parts.items()}

        if _hides_attributes(value):
            memo[id(value)] = object.__new__(type(value))
            memo[id(value)].__setstate__(copied(_attributes_of(value)))
        elif recipe := compiled.recipe_for(value):  # its own copy forgets how it was compiled
            module, hooks, *settings = recipe.arguments
            module = deep_copy(module, memo, gradients)
            memo[id(value)] = recipe.make(module, copied(hooks), *settings)
        if not isinstance(value, torch.Tensor):
            return
        # deepcopy refuses a tensor with a history, and gives a slice the whole storage.
        if type(value) is torch.Tensor and not vars(value):
            memo[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
        if gradients and value.is_leaf and value.grad is not None:
            copy.deepcopy(value, memo).grad = value.grad.detach().clone()

    # Walking and guarding

    def is_mutable(self, kind: type) -> bool | None:
        if issubclass(kind, torch.Tensor):
            return True
        return False if kind.__module__ == "torch" else None  # dtypes, layouts and the like

    def extents(self, value: Any) -> Iterator[Extent]:
        try:
            start = value.data_ptr()
            sizes = value.size()
            strides = value.stride()
        except (RuntimeError, ValueError):  # it is sparse, or a lazy module has yet to make it
            return
        if start and all(sizes):
            last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            yield Extent(str(value.device), start, start + (last + 1) * value.element_size())

    def weights(self, value: Any) -> Iterable[Any]:
        if isinstance(value, torch.Tensor):
            return [value]
        if isinstance(value, torch.optim.Optimizer):
            return list(value.state.values())
        return [vars(value).get("_parameters"), vars(value).get("_buffers")]

    # Averaging

    def to_array(self, tensor: Any) -> Array:
        if _is_narrow_float(tensor.dtype):
            tensor = tensor.detach().cpu().view(_integer_like(tensor.dtype))
        array: Array = tensor.numpy(force=True)
        return array

    def from_array(self, array: Array, like: Any) -> Any:
        like = like.detach()
        tensor = torch.from_numpy(array)
        if _is_narrow_float(like.dtype):
            tensor = tensor.view(like.dtype)
        if tensor.stride() != like.stride():
            tensor = torch.empty_like(like, device="cpu").copy_(tensor)
        return tensor.to(like.device)

    def bits(self, tensor: Any) -> Bits | None:
        dtype = tensor.dtype
        if not _is_narrow_float(dtype):
            return None

        def widen(block: Array) -> Any:
            return torch.from_numpy(block).view(dtype).double().numpy()

        def narrow(block: Array) -> Any:
            return torch.from_numpy(block).to(dtype).view(_integer_like(dtype)).numpy()

        return Bits(widen, narrow)

    def is_dense(self, tensor: Any) -> bool:
        return tensor.layout is torch.strided

    def identity(self, tensor: Any) -> Hashable:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    def take_apart(self, value: Any) -> Parts | None:
        if not isinstance(value, torch.nn.Module):
            return None
        state = value.state_dict(keep_vars=True)
        # Quantised weights have no mean. As texts they must be the same in all the models.
        fixed = quantized.digests_in(state)
        tensors = {
            name: each
            for name, each in state.items()
            if isinstance(each, torch.Tensor) and not each.is_quantized
        }

        def put_together(results: Mapping[str, Any]) -> Any:
            # With the results in its memo, the copy is built around them.
            memo: dict[int, Any] = {}
            for name, tensor in tensors.items():
                result = results[name]
                if isinstance(tensor, torch.nn.Parameter):
                    result = type(tensor)(result, tensor.requires_grad)
                memo.setdefault(id(tensor), result)
            return deep_copy(value, memo)

        return Parts(tensors | fixed, put_together)

    # Restoring

    kinds = KINDS
    switches = {
        "torch products": Switch.of_functions(
            "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
        ),
        "torch dtype": Switch.of_functions("torch", "get_default_dtype", "set_default_dtype"),
        "torch gradients": Switch.of_functions("torch", "is_grad_enabled", "set_grad_enabled"),
        "torch threads": Switch.of_functions("torch", "get_num_threads", "set_num_threads"),
        "torch determinism": Switch.of_functions(
            "torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"
        ),
        "torch cudnn determinism": Switch.of_attribute("torch", "backends.cudnn.deterministic"),
        "torch cudnn benchmark": Switch.of_attribute("torch", "backends.cudnn.benchmark"),
        # A restored hook has its number, which a new one must not take.
        "torch hooks": Switch.of_attribute("torch", "utils.hooks.RemovableHandle.next_id"),
    }
    may_hold_generators = False

    def reduce_for_digest(self, value: Any) -> Any:
        """A storage's own pickle holds its address."""
        if not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return NotImplemented
        region = Region(Span.of(getattr(value, "_untyped_storage", value)))
        return tuple, ([region.read()],)

    # Generators that the user makes

    generators = ("torch._C.Generator",)

    def position_of(self, generator: Any) -> Array:
        position: Array = generator.get_state().numpy()
        return position

    def move_to(self, generator: Any, position: Array) -> None:
        generator.set_state(torch.from_numpy(position))

    # The generators of the process

    def generator_states(self) -> dict[str, Any]:
        states = {"torch": torch.get_rng_state().numpy()}
        if torch.cuda.is_initialized():  # asking sooner would claim a GPU
            states["cuda"] = [state.numpy() for state in torch.cuda.get_rng_state_all()]
        return states

    def restore_generators(self, states: Mapping[str, Any]) -> None:
        if "torch" in states:
            torch.set_rng_state(torch.from_numpy(states["torch"].copy()))
            # The GPUs' generators had not been used yet, so all that they had was the seed.
            if "cuda" not in states and torch.backends.cuda.is_built():
                torch.cuda.manual_seed_all(torch.initial_seed())
        else:  # storage format 1 has only a seed for a torch that the callable imported
            torch.manual_seed(states["torch_seed"])
        for device, state in enumerate(states.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(state.copy()), device)

    def seed_generators(self, seed: int) -> None:
        torch.manual_seed(seed)  # which seeds the GPUs too

    def reseed_generators(self, salt: bytes) -> None:
        self.seed_generators(mixed(bytes(torch.get_rng_state().numpy()), salt) % 2**63)

    def advance_generators(self) -> None:
        torch.rand(1, device="cpu")

    # Storages

    def storage_extent(self, storage: Any) -> Extent:
        start = storage.data_ptr()
        return Extent(str(storage.device), start, start + storage.nbytes())

    def new_storage(self, size: int, device: str) -> Any:
        return torch.UntypedStorage(size, device=recipes.nearest_device(device))

    def read_storage(self, storage: Any) -> NDArray[np.uint8]:
        return recipes.raw_bytes(local_recipes.as_tensor(storage))

    def write_storage(self, storage: Any, data: NDArray[np.uint8]) -> None:
        local_recipes.as_tensor(storage).copy_(torch.from_numpy(data))


_TENSOR_MODULES = ("torch", "torch.nn.parameter")  # a subclass from elsewhere has its own pickling
_CONSTANTS = (torch.layout, torch.qscheme, torch.memory_format)
# With this module imported, format 1's survey counted a module's hooks apart from their handles'.
_COUNTS_HOOKS_TWICE = "transformers.utils.output_capturing"


def _hides_attributes(value: Any) -> bool:
    """An optimizer's pickle leaves out its hooks, and all that a subclass such as LBFGS adds."""
    kind = type(value)
    base = torch.optim.Optimizer
    ways = "__getstate__", "__reduce__", "__reduce_ex__"
    return issubclass(kind, base) and all(getattr(kind, way) is getattr(base, way) for way in ways)


def _attributes_of(optimizer: Any) -> dict[str, Any]:
    """All but `step`, which is a scheduler's wrapper around the method."""
    return {name: each for name, each in vars(optimizer).items() if name != "step"}


@cache
def _is_narrow_float(dtype: Any) -> bool:
    """NumPy lacks most of these, so it sees their bits, and torch converts a block at a time."""
    return bool(dtype.is_floating_point and dtype.itemsize < 4)


def _integer_like(dtype: Any) -> Any:
    return torch.int16 if dtype.itemsize == 2 else torch.int8


ADAPTER = Torch()

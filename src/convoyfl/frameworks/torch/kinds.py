"""How recovery saves torch's objects, and patches them after a restart."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from convoyfl.codec.classes import dotted
from convoyfl.frameworks.torch import compiled
from convoyfl.frameworks.torch.local_recipes import has_live_graph, make_kept_loss
from convoyfl.frameworks.torch.recipes import raw_bytes
from convoyfl.recovery.kinds import generators, handles, objects
from convoyfl.recovery.kinds.arrays import OverMemory
from convoyfl.recovery.kinds.base import ATOMS, Choice, Kind, Label, Unsavable, advanced_iterator
from convoyfl.recovery.memory import Location, Span


def _plainly() -> Any:
    """A context in which a subclass, such as MONAI's, does not intercept what is asked of it."""
    return torch._C.DisableTorchFunction()


def _storage_at(place: Location) -> Any:
    """The region's own storage, or else one over memory that NumPy owns."""
    whole = place.region.storage()
    if whole is not None and place.size == place.region.size:
        return whole
    return torch.from_numpy(place.array()).untyped_storage()


class Tensor(OverMemory):
    """Patched in place, since optimizers and C code hold on to these very objects."""

    name = "torch.Tensor"
    is_patchable = True

    def span(self, value: Any) -> Span:
        with _plainly():
            return Span.of(value.untyped_storage())

    def elements(self, value: Any) -> bytes:
        return raw_bytes(value.detach()).tobytes()

    def held(self, value: Any) -> Sequence[Any]:
        with _plainly():
            if not value.is_leaf:
                return [type(value), vars(value) or None, None, None, None]
            hooks = value._backward_hooks, value._post_accumulate_grad_hooks
            return [type(value), vars(value) or None, value.grad, *hooks]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["__class__", "__dict__", "grad", "_backward_hooks", "_post_accumulate_grad_hooks"]

    def signature(self, value: Any) -> object:
        with _plainly():
            return value.data_ptr(), self._layout(value)

    def fingerprint(self, value: Any) -> object:
        with _plainly():
            return self._layout(value)

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value)]

    def filling(self, value: Any) -> Sequence[Any]:
        with _plainly():
            return [Span.of(value.untyped_storage()), *self.held(value), *self._layout(value)]

    def make(self, *arguments: Any) -> Any:
        return torch.Tensor._make_subclass(arguments[0], torch.empty(0))

    def fill(self, value: Any, filling: list[Any]) -> None:
        place, kind, attributes, grad, hooks, later_hooks, *layout = filling
        dtype, requires_grad, offset, *sizes = layout
        storage = _storage_at(place)
        data = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
        data.set_(storage, offset, sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :])
        with _plainly():
            value.__class__ = kind
            value.__dict__ = attributes or {}
            if value.is_leaf:
                value.requires_grad_(False)  # or its dtype could not change
            value.data = data
            if value.is_leaf:
                value.requires_grad_(requires_grad)
                value.grad = grad
            if hooks is not value._backward_hooks:
                value._backward_hooks = hooks
            if later_hooks is not value._post_accumulate_grad_hooks:
                value._post_accumulate_grad_hooks = later_hooks

    @staticmethod
    def _layout(value: Any) -> tuple[Any, ...]:
        dtype = str(value.dtype).removeprefix("torch.")
        return dtype, value.requires_grad, value.storage_offset(), *value.size(), *value.stride()


class LiveTensor(Tensor):
    """One that `backward` could still be called through."""

    def held_by(self, holders: Sequence[Any]) -> Kind:
        """A module's note of its last output is written over before anything uses its graph."""
        modules = (issubclass(type(each), torch.nn.Module) for each in holders[-4:])
        return KEPT_LOSS if any(modules) else self

    def arguments(self, value: Any) -> Sequence[Any]:
        raise Unsavable(
            "is a tensor with a live autograd graph, which cannot be saved.",
            "Keep its detach(), or keep the inputs and compute it again in the step that calls "
            "backward().",
        )


class KeptLoss(Tensor):
    """A loss that was kept without `.item()`. Its graph is missed only if it is used."""

    name = "kept loss"
    is_patchable = False

    def arguments(self, value: Any) -> Sequence[Any]:
        return [value.detach()]

    def filling(self, value: Any) -> Any:
        return None

    def make(self, *arguments: Any) -> Any:
        return make_kept_loss(*arguments)


class Generator(generators.Generator):
    name = "torch.Generator"

    def state(self, value: Any) -> bytes:
        return bytes(value.get_state().numpy())

    def set_state(self, value: Any, state: bytes) -> None:
        value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def arguments(self, value: Any) -> Sequence[Any]:
        return [str(value.device)]

    def make(self, *arguments: Any) -> Any:
        return torch.Generator(arguments[0])

    def reseed(self, value: Any, salt: bytes) -> None:
        value.manual_seed(generators.mixed(self.state(value), salt) % 2**63)


class Optimizer(objects.Instance):
    """A constructor wraps its class's `step` in what calls the hooks, and none may have run yet."""

    name = "torch optimizer"

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), getattr(type(value).step, "hooked", False)]

    def make(self, *arguments: Any) -> Any:
        kind, calls_hooks = arguments
        optimizer = super().make(kind)
        if calls_hooks:
            optimizer._patch_step_function()
        return optimizer


class Compiled(objects.Instance):
    """One that a step made is compiled anew, since the compiler's own state cannot be saved."""

    name = "torch compiled module"

    def arguments(self, value: Any) -> Sequence[Any]:
        recipe = compiled.recipe_for(value)
        if recipe is None:
            raise Unsavable(
                "is a module that a step compiled with a backend or options that cannot be saved.",
                "Compile it in the private-attributes callable, or in each step that uses it.",
            )
        return recipe.arguments

    def make(self, *arguments: Any) -> Any:
        return compiled.make_compiled(*arguments)

    def filling(self, value: Any) -> Sequence[Any]:
        return []

    def fill(self, value: Any, filling: list[Any]) -> None:
        """All that can change lies in the module that it wraps."""


class Scripted(Kind):
    """The C side of a scripted or traced module. It can be patched, but not made."""

    name = "torch.ScriptModule"
    is_patchable = True
    has_signature = True
    is_handle = True

    def held(self, value: Any) -> Sequence[Any]:
        return [each for each in self._attributes(value).values() if self._is_tensor(each)]

    def signature(self, value: Any) -> object:
        attributes = self._attributes(value).items()
        return repr([(name, each) for name, each in attributes if not self._is_tensor(each)])

    def arguments(self, value: Any) -> Sequence[Any]:
        raise Unsavable(
            "is a scripted module that a step made, which cannot be saved.",
            "Script it in the private-attributes callable, or in each step that uses it.",
        )

    def filling(self, value: Any) -> Sequence[Any]:
        return [self._attributes(value)]

    def fill(self, value: Any, filling: list[Any]) -> None:
        for name, item in filling[0].items():
            value.setattr(name, item)

    @staticmethod
    def _attributes(value: Any) -> dict[str, Any]:
        """Its own, less its submodules, which their Python wrappers lead to."""
        found = torch._C._jit_debug_module_iterators(value)["named_attributes"]
        return {
            name: item
            for name, item in found
            if type(item) in (*ATOMS, list, dict, tuple) or Scripted._is_tensor(item)
        }

    @staticmethod
    def _is_tensor(value: Any) -> bool:
        return isinstance(value, torch.Tensor)


class LoaderWorkers(Kind):
    """The iterator of a loader with worker processes, which each have state of their own."""

    name = "loader workers"
    has_signature = True
    is_handle = True

    def held(self, value: Any) -> Sequence[Any]:
        return [value._sampler_iter]  # a new one for each pass

    def signature(self, value: Any) -> object:
        return value._num_yielded

    def arguments(self, value: Any) -> Sequence[Any]:
        if type(value) is _WorkersToStart:
            return []
        if not value._persistent_workers:
            raise advanced_iterator()
        if not _draws_nothing(value):
            raise Unsavable(
                "is a loader's persistent workers, whose random generators and copies of the data "
                "set cannot be saved.",
                "Give the DataLoader persistent_workers=False.",
            )
        return []

    def make(self, *arguments: Any) -> Any:
        return _WorkersToStart()


class _WorkersToStart:
    """Stands in for persistent workers until their loader's next pass.

    Only a loader's first pass draws a seed for its workers, so starting them again must not.
    """

    _sampler_iter = None

    def _reset(self, loader: Any) -> None:
        generator = loader.generator or torch.default_generator
        before = generator.get_state()
        loader._iterator = loader._get_iterator()
        generator.set_state(before)
        loader._iterator._reset(loader)


def _draws_nothing(iterator: Any) -> bool:
    """Whether the workers only run torch's own code for picking and stacking rows."""

    def only_indexes(data: Any) -> bool:
        name = dotted(type(data))
        if name == "torch.utils.data.dataset.Subset":
            return only_indexes(data.dataset)
        if name == "torch.utils.data.dataset.ConcatDataset":
            return all(map(only_indexes, data.datasets))
        return type(data) in (list, tuple, range) or name in _PLAIN_DATA

    collates_plainly = getattr(iterator._collate_fn, "__module__", "").startswith("torch.utils")
    return collates_plainly and only_indexes(iterator._dataset)


_PLAIN_DATA = ("torch.utils.data.dataset.TensorDataset", "torch.Tensor", "numpy.ndarray")


def choose_for_tensor(value: Any) -> Kind:
    with _plainly():
        is_dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
        wraps_others = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if not is_dense or wraps_others or value.is_meta or value.is_conj() or value.is_neg():
            return objects.SEALED
        if value.grad_fn and has_live_graph(value):
            return LIVE_TENSOR if value.dim() else KEPT_LOSS
    return TENSOR


TENSOR = Tensor()
LIVE_TENSOR = LiveTensor()
KEPT_LOSS = KeptLoss()
LOADER_WORKERS = LoaderWorkers()

_CONSTANTS = ("dtype", "device", "Size", "layout", "memory_format")
# These have no state at all, though they cannot be copied.
_STATELESS = (
    *("ScriptFunction", "ScriptMethod", "jit.ScriptFunction"),
    *("ConcreteModuleType", "ModuleDict", "ParameterDict", "BufferDict"),
)

KINDS: dict[str, Choice] = {
    "torch.Tensor": choose_for_tensor,
    **{f"torch.{name}": objects.CONSTANT for name in _CONSTANTS},
    **{f"torch.{name}": handles.SERVICE for name in _STATELESS},
    "torch._C.Generator": Generator(),
    "torch.optim.optimizer.Optimizer": Optimizer(),
    "torch._dynamo.eval_frame.OptimizedModule": Compiled(),
    "torch.ScriptModule": Scripted(),
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter": LOADER_WORKERS,
    dotted(_WorkersToStart): LOADER_WORKERS,
    "torch.utils.tensorboard.writer.SummaryWriter": handles.EVENT_WRITER,
}

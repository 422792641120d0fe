"""Hugging Face: Transformers, PEFT, Datasets and the tokenizers."""

import sys
from collections import OrderedDict
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList
from convoyfl.recovery.kinds import objects

_CAPTURING = "transformers.utils.output_capturing"
_INSTALLED = "_output_capturing_hooks_installed"


def is_kernel_function(value: Any) -> bool:
    """A function that Transformers has wrapped in a module, so that a kernel can replace it."""
    kind = type(value)
    return kind.__module__.startswith("transformers.") and kind.__qualname__.endswith(
        "<locals>.Func"
    )


def make_kernel_function(module: str, name: str) -> Any:
    found = vars(sys.modules[module])[name]
    if not is_kernel_function(found):
        raise TypeError(f"{name} is no kernel function")
    return type(found)()


def _without_capture_hooks(reduced: Any) -> Any:
    """Asking for hidden states hooks closures into a model. It hooks them in again when needed."""
    state = reduced[2]
    if type(state) is not dict or not (state.get("_forward_hooks") or _INSTALLED in state):
        return reduced
    hooks = state["_forward_hooks"]
    kept = OrderedDict(
        (k, hook) for k, hook in hooks.items() if getattr(hook, "__module__", "") != _CAPTURING
    )
    if hooks and len(kept) == len(hooks):
        kept = hooks  # the handles that can remove the other hooks point at this very dict
    state = {name: value for name, value in state.items() if name != _INSTALLED}
    return (*reduced[:2], state | {"_forward_hooks": kept}, *reduced[3:])


class HuggingFace(Adapter):
    data_sets = ("datasets.arrow_dataset.Dataset", "datasets.iterable_dataset.IterableDataset")

    allowed = AllowList(
        classes=(
            r"transformers\.generation\.configuration_utils\.\w+"
            r"|peft\.tuners\.lora\.variants\.\w+Variant"
            r"|peft\.tuners\.adalora\.layer\.RankAllocator"
            r"|transformers\.optimization\.(GreedyLR|StreamingAverage)"
        ),
        bases=(
            "transformers.configuration_utils.PretrainedConfig",
            "transformers.configuration_utils.PreTrainedConfig",
        ),
        values=(
            r"transformers\.(optimization|activations|loss)\.[\w.]+"
            r"|(transformers|peft)\.[\w.]+\.(forward|_?prepare_\w+_for_generation)"
            r"|transformers\.modeling_rope_utils\._compute_\w+_parameters"
            # Gradient checkpointing puts these into a model.
            r"|(transformers|peft)\.[\w.]+\.<locals>\.(make_inputs_require_grads?|checkpoint_func)"
        ),
        modules=(
            r"transformers\.(models|generation|loss|activations|pytorch_utils|optimization)(\.\w+)*"
            r"|transformers\.modeling_(utils|rope_utils|layers)"
            r"|peft\.(peft_model|mixed_model|config|tuners|utils)(\.\w+)*"
        ),
    )
    constructors = {"hugging_face.kernel_function": make_kernel_function}

    kinds = {
        "datasets.table.Table": objects.CONSTANT,
        "tokenizers.": objects.SEALED,
        "sentencepiece.": objects.SEALED,
    }

    def admits(self, value: Any) -> bool:
        return is_kernel_function(value)

    def portable(self, reduced: Any) -> Any:
        has_state = not isinstance(reduced, str) and len(reduced) >= 3
        if _CAPTURING not in sys.modules or not has_state:
            return reduced
        if getattr(reduced[0], "__name__", "") == "_rebuild_kernel_func":
            # That function would import whichever module the bytes name.
            return (make_kernel_function, *reduced[1:])
        return _without_capture_hooks(reduced)


ADAPTER = HuggingFace()

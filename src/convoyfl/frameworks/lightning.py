"""Lightning and torchmetrics.

Their modules and metrics are torch modules, and travel as those do. A module leaves its trainer
behind, as it does in any copy.
"""

from convoyfl.codec.adapter import Adapter, AllowList

_HYPERPARAMETERS = r"(lightning\.fabric|lightning_fabric)\.utilities\.data"


class Lightning(Adapter):
    allowed = AllowList(
        classes=rf"{_HYPERPARAMETERS}\.AttributeDict",
        # How a metric combines its states, and what it computes them with.
        values=(
            r"torchmetrics\.utilities\.data\.dim_zero_\w+"
            r"|torchmetrics\.metric\.(jit_distributed_available|_neg)"
            r"|torchmetrics\.utilities\.distributed\.gather_all_tensors"
        ),
        modules=(
            rf"{_HYPERPARAMETERS}"
            r"|torchmetrics\.(metric|collections|aggregation|utilities\.(data|distributed|enums))"
            r"|torchmetrics\.(classification|regression|segmentation|retrieval|wrappers)(\.\w+)*"
        ),
    )


ADAPTER = Lightning()

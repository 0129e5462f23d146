"""The update rule, as data that every back end implements."""

from dataclasses import dataclass
from typing import Literal, Sequence, Tuple

from ipu_lm.core.options import NoEffect, option

MOMENTS = ("first_moment", "second_moment")
_WITH_SGD = NoEffect("with sgd", lambda run: run.optimizer.name == "sgd")
_WITHOUT_SGD = NoEffect("with {optimizer.name}", lambda run: run.optimizer.name != "sgd")


@dataclass(frozen=True)
class Optimizer:
    """An update rule, applied after clipping the norm of all gradients together.

    `adamw`, `adam` and `sgd` are those of torch.optim. `lamb` is `adamw` with each matrix's step
    scaled by the norm of its weights over the norm of that step.
    """

    name: Literal["adamw", "adam", "lamb", "sgd"] = option(
        "adamw", "the optimiser", aliases=("optimizer",)
    )
    beta1: float = option(0.9, "decay of the first moment", minimum=0, below=1, idle=[_WITH_SGD])
    beta2: float = option(0.999, "decay of the second moment", minimum=0, below=1, idle=[_WITH_SGD])
    epsilon: float = option(1e-6, "added to the second moment's root", above=0, idle=[_WITH_SGD])
    bias_correction: bool = option(
        True, "correct the moments for starting at zero", idle=[_WITH_SGD]
    )
    momentum: float = option(
        0.0, "decay of sgd's velocity", minimum=0, below=1, idle=[_WITHOUT_SGD]
    )
    weight_decay: float = option(0.01, "decay of all weights but biases and norms", minimum=0)
    gradient_clipping: float = option(1.0, "largest global gradient norm; 0 is off", minimum=0)

    @property
    def moments(self) -> Tuple[str, ...]:
        """The state kept for each parameter. Momentum's velocity counts as a first moment."""
        if self.name != "sgd":
            return MOMENTS
        return MOMENTS[:1] if self.momentum else ()

    @property
    def decays_gradient(self) -> bool:
        """Whether weight decay joins the gradient, and so passes through the moments."""
        return self.name in ("adam", "sgd")

    def decay_for(self, shape: Sequence[int]) -> float:
        return self.weight_decay if len(shape) > 1 else 0.0

    def rescales(self, shape: Sequence[int]) -> bool:
        """Whether LAMB's trust ratio applies to a parameter of this shape."""
        return self.name == "lamb" and len(shape) > 1

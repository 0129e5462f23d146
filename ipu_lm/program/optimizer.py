"""The update rule, as data that every back end implements."""

from dataclasses import dataclass
from typing import Literal, Sequence

from ipu_lm.options import option

MOMENTS = ("first_moment", "second_moment")


@dataclass(frozen=True)
class Optimizer:
    """AdamW with bias correction, after clipping the norm of all gradients together."""

    name: Literal["adamw"] = option("adamw", "the optimiser")
    beta1: float = option(0.9, "decay of the first moment", minimum=0, below=1)
    beta2: float = option(0.999, "decay of the second moment", minimum=0, below=1)
    epsilon: float = option(1e-6, "added to the second moment's root", above=0)
    weight_decay: float = option(0.01, "decoupled decay; biases and norms have none", minimum=0)
    gradient_clipping: float = option(1.0, "largest global gradient norm; 0 is off", minimum=0)

    def decay_for(self, shape: Sequence[int]) -> float:
        return self.weight_decay if len(shape) > 1 else 0.0

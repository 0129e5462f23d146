"""The scalars that PopART derives from hyperparameters, under the names in `ipu_param`."""

from __future__ import annotations

from .hyperparameters import Group, Hyperparameter


def has_velocity(group: Group) -> bool:
    return group["momentum"] != Hyperparameter(0.0, constant=True)


def derive_scalars(algorithm: str, group: Group, divisor: int) -> Group:
    """Return one weight's scalars. `divisor` turns the summed gradient into a mean."""

    def derived(value: float, *sources: str) -> Hyperparameter:
        return Hyperparameter(value, all(group[source].constant for source in sources))

    rate, decay, scale = (group[key].value for key in ("lr", "weight_decay", "loss_scaling"))
    unscale = derived(1 / (scale * divisor), "loss_scaling")
    shared = {
        "learningRate": group["lr"],
        "weightDecay": group["weight_decay"],
        "lossScaling": group["loss_scaling"],
    }
    if algorithm == "RMSprop":
        return {
            **shared,
            "adaptiveAlpha": group["alpha"],
            "adaptiveEps": group["eps"],
            "adaptiveMomentum": group["momentum"],
            "adaptiveGradientScaling": unscale,
        }
    if algorithm != "SGD":
        return {
            **shared,
            "adamBeta1": group["beta1"],
            "adamBeta2": group["beta2"],
            "adamEps": group["eps"],
            "adamGradientScaling": unscale,
            **({"maxWeightNorm": group["max_weight_norm"]} if algorithm == "LAMB" else {}),
        }
    kept = 1 - group["dampening"].value
    if not has_velocity(group):
        return {
            "scaledLearningRate0": derived(
                rate * kept / (scale * divisor), "lr", "dampening", "loss_scaling"
            ),
            "weightDecayScaleFactor0": derived(
                1 - rate * kept * decay, "lr", "dampening", "weight_decay"
            ),
        }
    # The velocity is kept multiplied by the loss scale.
    return {
        "scaledLearningRate2": derived(rate / scale, "lr", "loss_scaling"),
        "scaledMomentum2": group["momentum"],
        "scaledWeightDecay1": derived(
            kept * decay * scale, "dampening", "weight_decay", "loss_scaling"
        ),
        "dampeningScaleFactor2": derived(kept / divisor, "dampening", "loss_scaling"),
    }

"""The optimizer step: schedule, clipping, and state that checkpoints by parameter name."""

import math
from typing import Any

import torch
from olmo_core.distributed.utils import get_full_tensor
from olmo_core.optim import AdamWConfig

from open_rl.config import OptimConfig
from open_rl.training.offload import OffloadedAdamW


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """At `step`, counted from 1. A decay would reach 0 just after the last step."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factors[config.schedule]


class Optimizer:
    """With `offload`, Adam's moments stay in the host's memory between steps."""

    def __init__(self, model: torch.nn.Module, config: OptimConfig, offload: bool = False) -> None:
        self._config = config
        # This stays true if a step fails partway, when only some of the weights have changed.
        self.stepping = False
        self._offloaded: OffloadedAdamW | None = None
        self._parameters = {
            name.replace("._checkpoint_wrapped_module", ""): parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self._optimizer: torch.optim.Optimizer
        if config.name == "sgd":
            self._optimizer = torch.optim.SGD(
                self._parameters.values(), weight_decay=config.weight_decay
            )
            return
        settings = config.model_dump(include={"lr", "betas", "eps", "weight_decay"})
        self._optimizer = AdamWConfig(**settings, fused=True).build(model)
        # A checkpoint loads into existing state. torch would create it by taking a step, which
        # shifts Adam's bias correction for the rest of the run.
        for parameter in self._parameters.values():
            home = "cpu" if offload else parameter.device
            self._optimizer.state[parameter] = {
                "step": torch.zeros((), device=home),
                "exp_avg": torch.zeros_like(parameter, device=home),
                "exp_avg_sq": torch.zeros_like(parameter, device=home),
            }
        if offload:
            self._offloaded = OffloadedAdamW(self._optimizer, parameter.device)

    def state(self) -> dict[str, dict[str, Any]]:
        """The live tensors, so loading into them restores the optimizer."""
        state = self._optimizer.state
        return {name: state[p] for name, p in self._parameters.items() if p in state}

    def step(self, lr: float) -> float:
        """Returns the gradient norm before clipping. If that is not finite, changes nothing."""
        parameters = list(self._parameters.values())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        total = get_full_tensor(torch.nn.utils.get_total_norm(gradients))
        norm, limit = total.item(), self._config.max_grad_norm
        if math.isfinite(norm):
            if limit and norm > limit:
                torch.nn.utils.clip_grads_with_norm_(parameters, limit, total)
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self.stepping = True
            (self._offloaded or self._optimizer).step()
            self.stepping = False
        return norm

    def zero_grad(self) -> None:
        self._optimizer.zero_grad(set_to_none=True)

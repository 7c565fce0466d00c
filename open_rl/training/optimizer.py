"""The optimizer step, with clipping, and with state that is saved by parameter name."""

import math
from typing import Any

import torch
from olmo_core.distributed.utils import get_full_tensor
from olmo_core.optim import OptimConfig, SkipStepOptimizer

from open_rl.training.offload import OffloadedAdamW


class Optimizer:
    """Wraps the optimizer that `config` builds. With `offload`, AdamW's state is on the host."""

    def __init__(
        self, model: torch.nn.Module, config: OptimConfig, max_norm: float | None, offload: bool
    ) -> None:
        self._max_norm = max_norm
        # This stays true if a step fails partway, when only some of the weights have changed.
        self.stepping = False
        self._parameters = {
            name.replace("._checkpoint_wrapped_module", ""): parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self._optimizer = config.build(model)
        self.param_groups = self._optimizer.param_groups
        self._offloaded: OffloadedAdamW | None = None
        # A checkpoint loads into existing state, but torch creates that state only in a step.
        if isinstance(self._optimizer, torch.optim.AdamW):
            self._create_adamw_state(offload)
        elif not isinstance(self._optimizer, torch.optim.SGD):
            self._create_state_by_a_step()

    def _create_adamw_state(self, offload: bool) -> None:
        fused = self._optimizer.defaults["fused"]
        for parameter in self._parameters.values():
            device = "cpu" if offload else parameter.device
            self._optimizer.state[parameter] = {
                "step": torch.zeros((), device=device if fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter, device=device),
                "exp_avg_sq": torch.zeros_like(parameter, device=device),
            }
        if offload:
            self._offloaded = OffloadedAdamW(self._optimizer, parameter.device)

    def _create_state_by_a_step(self) -> None:
        """Take a step with no gradient and a rate of 0, and then set its count back to 0."""
        rates = [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            group["lr"] = group["lr"] * 0
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self._optimizer.step()
        self._optimizer.zero_grad()
        for group, rate in zip(self.param_groups, rates, strict=True):
            group["lr"] = rate
        for state in self.state().values():
            if "step" in state:
                state["step"].zero_()

    def state(self) -> dict[str, dict[str, Any]]:
        """Return the live tensors of each parameter. Loading into them restores the optimizer."""
        state = self._optimizer.state
        return {name: state[p] for name, p in self._parameters.items() if p in state}

    def step(self, loss: float) -> float:
        """Clip and apply the gradient, unless it is not finite. Return its unclipped norm."""
        parameters = list(self._parameters.values())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        total = get_full_tensor(torch.nn.utils.get_total_norm(gradients))
        if math.isfinite(norm := total.item()):
            if self._max_norm and norm > self._max_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._max_norm, total)
            if isinstance(self._optimizer, SkipStepOptimizer):  # It skips a step with an outlier.
                self._optimizer.latest_loss = total.new_tensor(loss)
                self._optimizer.latest_grad_norm = total
            self.stepping = True
            (self._offloaded or self._optimizer).step()
            self.stepping = False
        return norm

"""Starts the rollout process of a plan, and stops it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from open_rl.cluster.group import process_group
from open_rl.cluster.nodes import Node
from open_rl.cluster.ranks import is_rank_zero
from open_rl.rollout.client import RolloutClient
from open_rl.rollout.process import RolloutProcess
from open_rl.run.sizing.fit import Sizing
from open_rl.run.spec import RunSpec
from open_rl.samplers.transfer.base import by_file
from open_rl.samplers.transfer.ipc import by_cuda_ipc
from open_rl.system.processes import private_folder

_STALL_SECONDS = 3600.0


class Rollouts(RolloutClient):
    """The sampler, rewards and envs of a run. Use it in a `with` statement, on every rank.

    Entering joins torchrun's process group if need be, and starts the processes without waiting
    for them. Leaving always stops them.

    :param plan: The result of `make_plan`. Only rank 0 reads its tasks.
    :param sizing: The result of `size_run`.
    :param logs: The folder for the logs of the sampler and the rollout process.
    :param saved: The folder in which to save rollouts. With None, none are saved.
    :param nodes: The nodes on which actors may start. By default, there is only this machine.
    """

    def __init__(
        self,
        plan: RunSpec,
        sizing: Sizing,
        logs: str | Path,
        saved: str | Path | None = None,
        nodes: list[Node] | None = None,
    ) -> None:
        self._plan, self._sizing, self._nodes = plan, sizing, nodes or [Node()]
        self._logs, self._saved, config = Path(logs), Path(saved) if saved else None, plan.config
        allowed = [config.rollout.max_seconds, *(reward.timeout or 0 for reward in config.reward)]
        seconds = config.rollout.stall_timeout or max(_STALL_SECONDS, 2 * max(allowed))
        stall = (seconds, "rollout.stall_timeout")
        start = max(stall, (config.actor.timeout, "actor.timeout"))
        # A stuck update must be named before the ranks that wait for it time out.
        update = min(stall, (0.8 * config.resources.timeout, "80% of resources.timeout"))
        process = RolloutProcess(self._logs / "rollout.log", stall, start, update)
        super().__init__(process, plan.steps_per_epoch)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(process_group(self._plan.config.resources))
            if is_rank_zero():
                self._logs.mkdir(parents=True, exist_ok=True)
                private = stack.enter_context(private_folder())
                nodes = [replace(self._nodes[0], private=str(private)), *self._nodes[1:]]
                arguments = (self._plan, self._sizing, nodes, self._logs, self._saved)
                transfer = self._transfer(private, stack)
                self.process.start(
                    "open_rl.run.rollout_parts:build_service", *arguments, transfer=transfer
                )
                stack.callback(self.process.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _transfer(self, folder: Path, stack: ExitStack) -> Callable[..., float]:
        """Return the function that sends weights to the sampler."""
        if self._sizing.transfer == "ipc":
            return by_cuda_ipc
        if self._sizing.transfer == "nccl" and self._plan.train_tasks:
            from open_rl.samplers.transfer.nccl import NcclTransfer

            return stack.enter_context(closing(NcclTransfer()))
        if self._plan.config.actor.urls or any(a.node for a in self._sizing.placement.actors):
            folder = stack.enter_context(
                private_folder(self._logs.parent)
            )  # All nodes can read it.
        return partial(by_file, folder=folder)

"""Runs the forward and backward passes over one step's packs, a minibatch at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.distributed.utils import all_gather_object, get_world_size, is_distributed
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from open_rl.errors import OpenRLError
from open_rl.model.attention import to_device
from open_rl.model.policy import Policy
from open_rl.objective.loss import Loss, Tokens
from open_rl.packing.batches import Minibatch, RankBatch
from open_rl.packing.packs import PackedBatch
from open_rl.training.config import GRPOTrainModuleConfig

# Takes a pack and a temperature, and gives logprobs and entropies of shape [trained tokens].
LogprobModel = Callable[[PackedBatch, float], tuple[Tensor, Tensor]]


class TokenGaps(NamedTuple):
    """The trainer's logprob minus the sampler's, and each token's place. Each is [tokens]."""

    gaps: np.ndarray
    episodes: np.ndarray
    forks: np.ndarray
    positions: np.ndarray

    def in_order(self) -> np.ndarray:
        """Return the gaps episode by episode. The sort is stable, so tokens keep their order."""
        return self.gaps[np.lexsort((self.forks, self.episodes))]


class StepRunner:
    """Lives for one step, and every rank makes the same calls on it.

    `frozen` holds the reference and the teacher, each under the field of `Tokens` that it fills.
    """

    def __init__(
        self,
        batch: RankBatch,
        policy: Policy,
        frozen: dict[str, LogprobModel],
        loss: Loss,
        config: GRPOTrainModuleConfig,
    ) -> None:
        self._batch, self._policy, self._frozen, self._loss = batch, policy, frozen, loss
        self._config, self._device = config, policy.device
        # For each pack, these are the logprobs that no update changes, so they are computed once.
        self._fixed: dict[int, dict[str, Tensor]] = defaultdict(dict)
        self._gaps: dict[int, Tensor] = {}
        self._failure: OpenRLError | None = None

    @torch.no_grad()
    def record_logprobs(self, minibatch: Minibatch) -> None:
        """Record the minibatch's gaps and old logprobs at the present weights."""
        for number in minibatch.packs:
            self._forward(number, minibatch)

    def run(self, minibatch: Minibatch, *, backward: bool) -> dict[str, float]:
        """Compute the minibatch's loss, and any gradient. Return the metrics of all ranks."""
        weights = self._loss.episode_weights(minibatch.token_counts)
        episode_sums = None
        if self._loss.by_sequence and minibatch.splits_episodes:
            episode_sums = self._sum_across_packs(minibatch)
        sums: dict[str, Any] = defaultdict(float)
        for number in minibatch.packs:
            if isinstance(self._policy, FSDPModule):  # Replicas average once for each update.
                self._policy.set_requires_all_reduce(number == minibatch.packs[-1])
            with torch.set_grad_enabled(backward):
                for name, value in self._run_pack(number, minibatch, weights, episode_sums):
                    sums[name] += value.detach()
        for failure in filter(None, all_gather_object(self._failure)):
            failure.on_every_rank = True
            raise failure
        return _pool_over_ranks(sums, float(weights @ minibatch.token_counts))

    def token_gaps(self) -> TokenGaps:
        """Return the gaps of this rank's packs so far, each from the pack's first forward pass."""
        packs = [self._batch["packs"][number] for number in self._gaps]
        places = [
            np.stack([ids[p.targets] for ids in (p.response_masks, p.fork_numbers, p.position_ids)])
            for p in packs
        ]
        return TokenGaps(
            self._gaps_so_far(), *np.hstack([np.zeros((3, 0), int), *places], dtype="i4")
        )

    def parity(self) -> dict[str, float]:
        """Return the mean and the largest absolute gap, over the packs of all ranks so far."""
        gaps = np.abs(self._gaps_so_far())
        own = (gaps.sum(dtype=np.float64), len(gaps), gaps.max(initial=0))
        sums, counts, worst = np.array(all_gather_object(own)).T
        if not counts.any():
            return {}
        return {
            "parity/logprob_gap_mean": float(sums.sum() / counts.sum()),
            "parity/logprob_gap_max": float(worst.max()),
        }

    def _gaps_so_far(self) -> np.ndarray:
        return torch.cat([torch.zeros(0, device=self._device), *self._gaps.values()]).cpu().numpy()

    def _run_pack(
        self, number: int, minibatch: Minibatch, weights: np.ndarray, episode_sums: Tensor | None
    ) -> list[tuple[str, Tensor]]:
        """Run one pack, and return the weighted sum of each term of its loss."""
        pack, fixed = self._batch["packs"][number], self._fixed[number]
        with torch.no_grad():  # Frozen models go first, so that their activations are freed.
            for name, model in self._frozen.items():
                if name not in fixed:
                    fixed[name], _ = model(pack, self._config.temperature)
        tokens, episodes = self._forward(number, minibatch)
        if self._loss.by_sequence:
            totals = (
                self._sum_by_episode(tokens, episodes) if episode_sums is None else episode_sums
            )
            tokens.episode_log_ratios = totals[to_device(episodes, self._device)]
        weight = to_device(weights[episodes], self._device).to(tokens.logprobs.dtype)
        # The backward pass has two stages: from the loss to the logprobs, and from there into the
        # model. A failing surrogate then cannot leave other ranks stuck in an FSDP collective.
        outputs = (tokens.logprobs, tokens.entropy)
        leaves = [output.detach().requires_grad_(output.requires_grad) for output in outputs]
        tokens.logprobs, tokens.entropy = leaves
        try:
            sums = {name: (value * weight).sum() for name, value in self._loss(tokens).items()}
            self._differentiate(sums["total"])
        except OpenRLError as error:
            # This rank finishes the passes, since the others wait for it. Then all raise together,
            # and can save a checkpoint.
            self._failure, sums = self._failure or error, {}
            leaves[0].grad = torch.zeros_like(leaves[0])
        if torch.is_grad_enabled():
            pairs = zip(outputs, leaves, strict=True)
            used = {output: leaf.grad for output, leaf in pairs if leaf.grad is not None}
            torch.autograd.backward(list(used), list(used.values()))
        return list(sums.items())

    def _differentiate(self, loss: Tensor) -> None:
        try:
            if torch.is_grad_enabled():
                # The normaliser already counts all ranks' tokens, so undo FSDP's mean over ranks.
                (loss * get_world_size()).backward()
        except RuntimeError as error:
            raise self._loss.surrogate.fault(f"failed in the backward pass: {error}") from None

    def _forward(self, number: int, minibatch: Minibatch) -> tuple[Tokens, np.ndarray]:
        """Run the policy on a pack. Return its trained tokens, and the episode index of each."""
        pack, fixed = self._batch["packs"][number], self._fixed[number]
        logprobs, entropy = self._policy(pack, self._config.temperature)
        targets = pack.targets
        episodes = pack.response_masks[targets] - 1
        known = [pack.signals[name][targets] for name in ("logprobs", "advantages")]
        columns = to_device(
            np.stack([*known, minibatch.token_counts[episodes].clip(1)]), self._device
        )
        sampled, advantages, lengths = columns.to(logprobs.dtype)
        if number not in self._gaps:
            self._gaps[number] = logprobs.detach() - sampled
            to_sampler = self._config.objective.ratio_to == "sampler"
            fixed["old_logprobs"] = sampled if to_sampler else logprobs.detach()
        tokens = Tokens(logprobs, entropy, sampled, advantages=advantages, lengths=lengths, **fixed)
        return tokens, episodes

    def _sum_by_episode(self, tokens: Tokens, episodes: np.ndarray) -> Tensor:
        """Add up the log-ratios of each episode, giving shape [episodes, 2]."""
        totals = tokens.logprobs.new_zeros(len(self._batch["token_counts"]), 2)
        return totals.index_add(0, to_device(episodes, self._device), tokens.log_ratios)

    @torch.no_grad()
    def _sum_across_packs(self, minibatch: Minibatch) -> Tensor:
        """Add up log-ratios in an extra pass, since an episode's forks lie in several packs."""
        totals: Any = sum(
            self._sum_by_episode(*self._forward(number, minibatch)) for number in minibatch.packs
        )
        if is_distributed():
            dist.all_reduce(totals)
        return totals


def _pool_over_ranks(sums: dict[str, Tensor], total_weight: float) -> dict[str, float]:
    """Combine the ranks' metrics by adding sums, since a mean of their means would be biased."""
    totals: dict[str, float] = defaultdict(float, total=0.0)
    own = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)) if sums else {}
    for name, value in (pair for rank in all_gather_object(own) for pair in rank.items()):
        # "total" and "policy" keep the loss's scale. The rest become means, under any normaliser.
        totals[name] += value if name in ("total", "policy") else value / (total_weight or 1)
    return {f"loss/{name}": value for name, value in totals.items()}

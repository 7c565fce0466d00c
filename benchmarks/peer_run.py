"""Starts TRL on the job that an open_rl plan describes, with the best settings that run here."""

import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.watch import Steps, watch
from open_rl.cluster.memory import GIB
from open_rl.config import Config
from open_rl.config.file import dump_config
from open_rl.run.plan import Plan, task_length
from open_rl.run.sizing.memory import cached_token_bytes, parameter_count

_VLLM_OVERHEAD = 6 * GIB
_DEFAULT_SHARE, _MOST_AWAKE_SHARE, _MOST_SHARE = 0.3, 0.4, 0.85


def peer_settings(config: Config, micro_batch: int, gpu: bool) -> dict[str, Any]:
    rollout, optim, objective = config.rollout, config.optim, config.objective
    samples = rollout.prompts_per_step * rollout.samples_per_prompt
    if micro_batch < 1 or samples % micro_batch:
        raise SystemExit(f"--peer-micro-batch: {micro_batch} does not divide {samples} samples")
    return {
        "max_steps": config.steps,
        "seed": config.seed,
        "num_generations": rollout.samples_per_prompt,
        "max_completion_length": rollout.max_tokens,
        "temperature": rollout.temperature,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples // micro_batch,
        "loss_type": {"token": "dapo", "sample": "grpo"}[objective.normaliser],
        "scale_rewards": {"standardised": "group", "centred": "none"}[objective.advantages],
        "epsilon": objective.clip_low,
        "epsilon_high": objective.clip_high,
        "beta": objective.kl_coef,
        "optim": {"adamw": "adamw_torch_fused", "sgd": "sgd"}[optim.name],
        "learning_rate": optim.lr,
        "lr_scheduler_type": optim.schedule.replace("constant", "constant_with_warmup"),
        "warmup_steps": optim.warmup_steps,
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "adam_epsilon": optim.eps,
        "weight_decay": optim.weight_decay,
        "max_grad_norm": optim.max_grad_norm or 0.0,
        # As in open_rl, the optimizer updates float32 weights, whatever the passes compute in.
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": config.trainer.precision == "bfloat16" if config.trainer.precision else gpu,
        "use_cpu": not gpu,
        "use_liger_kernel": gpu,
        "gradient_checkpointing": False,
    }


def vllm_settings(plan: Plan, mean_length: float, gpu: bool) -> dict[str, Any]:
    """The correction for vLLM's logprobs stays on: it reuses the loss's own forward pass."""
    rollout, prompt = plan.config.rollout, max(map(task_length, plan.tasks))
    longest = prompt + rollout.max_tokens
    settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": longest}
    if not gpu:
        return settings
    total, weights = torch.cuda.get_device_properties(0).total_memory, parameter_count(plan.model)
    # Room for a whole step, or each turn of an agent would compute its history again.
    tokens = rollout.prompts_per_step * (prompt + rollout.samples_per_prompt * mean_length)
    cache = tokens * cached_token_bytes(plan.model, "bfloat16", 1)
    wanted = max((2 * weights + cache + _VLLM_OVERHEAD) / total, _DEFAULT_SHARE)
    # While vLLM samples, the trainer holds its weights and Adam's two moments.
    share = min(wanted, _MOST_SHARE - 12 * weights / total)
    return settings | {
        "vllm_gpu_memory_utilization": round(share, 2),
        # Asleep, it lends its memory to the trainer, but waking takes time.
        "vllm_enable_sleep_mode": wanted > min(share, _MOST_AWAKE_SHARE),
    }


def run_peer(plan: Plan, settings: dict[str, Any], folder: Path, until: int = 0) -> Steps:
    folder.mkdir()
    (folder / "config.yaml").write_text(dump_config(plan.config))
    (folder / "settings.json").write_text(json.dumps(settings))
    for split, tasks in {"train": plan.train, "eval": next(iter(plan.eval.values()), [])}.items():
        rows = ({"prompt": task.prompt, "columns": json.dumps(task.columns)} for task in tasks)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return watch("peer", ["benchmarks.peer", folder], folder, not settings["use_cpu"], until)

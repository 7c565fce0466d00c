"""Trains with TRL's GRPOTrainer, and writes metrics.jsonl as open_rl does.

Its argument is a folder with open_rl's `config.yaml`, TRL's `settings.json`, and rows with a
`prompt` in `train.jsonl` and, if there is an evaluation, `eval.jsonl`.
"""

import json
import re
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.rewards import noise, verifier_reward
from benchmarks.slow_tool import SlowTool, trl_rollout
from open_rl.config.file import load_config

_EVAL_BATCH = 256


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


class Peer(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self._folder, self._spent = folder, Counter[str]()
        self._config = config = load_config(folder / "config.yaml")
        name = config.reward[0].label
        self._reward = noise if name == noise.__name__ else verifier_reward(config.reward[0])
        rollout = None
        if config.env.name:
            sleep = self._timed("tools", time.sleep)
            rollout = partial(trl_rollout, SlowTool(**config.env.options), sleep=sleep)
        settings = json.loads((folder / "settings.json").read_text())
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = GRPOConfig(str(folder), logging_steps=1, **quiet, **settings)
        data = Dataset.from_list(_rows(folder / "train.jsonl"))
        self.trainer = trainer = GRPOTrainer(
            config.model, self._reward, arguments, data, callbacks=[self], rollout_func=rollout
        )
        trainer.remove_callback(PrinterCallback)
        trainer._generate = self._timed("rollout", trainer._generate)
        trainer._prepare_inputs = self._timed("inputs", trainer._prepare_inputs, synchronise=False)
        if trainer.use_vllm:
            engine = trainer.vllm_generation
            engine.sync_weights = self._timed("sync", engine.sync_weights)

    def _timed(self, part: str, function: Callable, synchronise: bool = True) -> Callable:
        clock = _now if synchronise else time.perf_counter

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = clock(), function(*args, **kwargs)
            self._spent[part] += clock() - start
            return result

        return timed

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._between_steps(0)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._spent["update"] -= _now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._spent["update"] += _now()

    def on_log(self, args: Any, state: Any, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "completions/mean_length" not in logs:
            return
        spent, samples = self._spent, args.generation_batch_size
        parts = {
            "time/generate": spent["rollout"] - spent["sync"] - spent["tools"],
            "time/tools": spent["tools"],
            "time/weight_update": spent["sync"],
            "time/train": spent["update"] - spent["inputs"],
        }
        seconds = _now() - self._began
        times = {"time/step": seconds, **parts, "time/rest": seconds - sum(parts.values())}
        tokens = round(samples * logs["completions/mean_length"])  # It leaves out tool results.
        counts = {"tokens/trained": tokens, "samples/trained": samples}
        self._write(state.global_step, times | counts)
        self._between_steps(state.global_step)

    def _between_steps(self, step: int) -> None:
        config = self._config
        if config.data.eval and (step % config.eval.every == 0 or step == config.steps):
            self._write(step, {f"eval/{config.data.eval[0].label}/reward": self._evaluate()})
        self._spent.clear()
        self._began = _now()

    def _evaluate(self) -> float:
        """Greedy, with the trainer's sampler. `evaluate` would also compute a loss."""
        trainer, rows, replies = self.trainer, _rows(self._folder / "eval.jsonl"), []
        prompts = [row["prompt"] for row in rows]
        sampler = trainer.vllm_generation if trainer.use_vllm else trainer.generation_config
        option = "temperature" if trainer.use_vllm else "do_sample"
        sampling = getattr(sampler, option)
        setattr(sampler, option, type(sampling)(0))
        for start in range(0, len(rows), _EVAL_BATCH):
            ids, _ = trainer._tokenize_prompts(prompts[start : start + _EVAL_BATCH])
            replies += trainer._generate_single_turn(ids, None, 1)[0]
        setattr(sampler, option, sampling)
        texts = trainer.processing_class.batch_decode(replies, skip_special_tokens=True)
        return fmean(self._reward(prompts, texts, [row["columns"] for row in rows]))

    def _write(self, step: int, metrics: dict[str, float]) -> None:
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")


if __name__ == "__main__":
    try:
        trainer = Peer(Path(sys.argv[1])).trainer
        trainer.train()
    except RuntimeError as error:
        if not re.search("out of memory|ALLOC_FAILED|can't allocate memory", str(error)):
            raise
        traceback.print_exc()
        signal.raise_signal(signal.SIGKILL)  # As the kernel does when the host's memory runs out.
    trainer.save_model()

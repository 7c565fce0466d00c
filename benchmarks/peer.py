"""Trains with TRL's GRPOTrainer, and appends each step's tokens and seconds to a file."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.rewards import noise
from benchmarks.workloads import LEARNING_RATE, WORKLOADS


def main(name: str, model: str, steps: str, micro_batch: str, scratch: str) -> None:
    workload, folder, gpu = WORKLOADS[name], Path(scratch), torch.cuda.is_available()
    samples = workload.prompts_per_step * workload.samples_per_prompt

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.last = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "completions/mean_length" in logs:
                start, self.last = self.last, time.perf_counter()
                tokens = samples * logs["completions/mean_length"]
                with (folder / "peer.jsonl").open("a") as file:
                    print(
                        json.dumps({"tokens/trained": tokens, "time/step": self.last - start}),
                        file=file,
                    )

    config = GRPOConfig(
        output_dir=str(folder / "peer"),
        max_steps=int(steps),
        learning_rate=LEARNING_RATE,
        num_generations=workload.samples_per_prompt,
        max_completion_length=workload.max_tokens,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=samples // int(micro_batch),
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=gpu,
        use_cpu=not gpu,
        use_vllm=gpu,
        vllm_mode="colocate",
        vllm_max_model_length=workload.prompt_tokens + workload.max_tokens + 16,
        use_liger_kernel=gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = load_dataset("json", data_files=str(folder / "prompts.jsonl"), split="train")
    GRPOTrainer(model, noise, config, data, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])

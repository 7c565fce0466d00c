"""Saves rollouts: a JSONL file for each step and each evaluation, with a line for each sample."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from open_rl.episode import Episode, Group
from open_rl.rollout.stream import StepGroups
from open_rl.run_dir import write_whole


def save_step(
    folder: Path, groups: StepGroups, advantages: Mapping[int, list[float | None]]
) -> None:
    step, records = groups.cursor.step, []
    for draw, group in sorted((groups.kept | groups.dropped).items()):
        for sample, record in enumerate(_records(step, draw, group)):
            status = "trained" if draw in groups.kept else "equal_rewards"
            record["status"] = "abstained" if record["reward"] is None else status
            record["advantage"] = advantages[draw][sample] if draw in groups.kept else None
            records.append(record)
    _write(folder, step, records)


def save_evaluation(folder: Path, name: str, step: int, groups: Sequence[Group]) -> None:
    records = [record for i, group in enumerate(groups) for record in _records(step, i, group)]
    _write(folder / "eval" / name, step, records)


def discard_from(folder: Path, first_step: int) -> None:
    """Removes the files of steps that a resumed run will do again."""
    for file in folder.rglob("step_*.jsonl"):
        step = file.stem.removeprefix("step_")
        if step.isdecimal() and int(step) >= first_step:
            file.unlink()


def _records(step: int, number: int, group: Group) -> Iterator[dict[str, Any]]:
    # The prompt can be far longer than the replies, so only a group's first line has it.
    first = group.episodes[0].prompt_ids
    for sample, episode in enumerate(group.episodes):
        record = {
            "step": step,
            "group": number,
            "sample": sample,
            "origin": group.task.origin,
            "dataset": group.task.dataset,
            "completion": episode.completion,
            "reward": episode.score.reward,
            "rewards": episode.score.parts,
            "timed_out": episode.score.timed_out,
            "error": episode.score.error,
            "extra": episode.score.extra,
            "truncated": episode.truncated,
            "policy_versions": episode.policy_versions,
            **_tokens(episode),
        }
        if not (sample and np.array_equal(episode.prompt_ids, first)):  # An env may vary it.
            record["prompt"] = episode.prompt or group.task.prompt
            record["prompt_ids"] = episode.prompt_ids.tolist()
        if episode.interactive:
            forks = [{"prompt_ids": f.prompt_ids.tolist(), **_tokens(f)} for f in episode.forks]
            record |= {"messages": episode.messages, "limit": episode.limit, "forks": forks}
        yield record


def _tokens(sequence: Episode) -> dict[str, Any]:
    return {
        "reply_ids": sequence.reply_ids.tolist(),
        "logprobs": sequence.logprobs.astype(float).round(7).tolist(),
        **({} if sequence.trained.all() else {"tool_mask": sequence.trained.astype(int).tolist()}),
    }


def _write(folder: Path, step: int, records: list[dict[str, Any]]) -> None:
    lines = (json.dumps(record, separators=(",", ":"), default=str) + "\n" for record in records)
    write_whole(folder / f"step_{step:06d}.jsonl", "".join(lines))

"""Saves rollouts and reads them back.

Each training step and each evaluation has a JSONL file, with one line for each episode. A step may
also have an array of logprob gaps between the trainer and the sampler.
"""

import io
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from open_rl.data.rows import reference_answers
from open_rl.errors import RunDirError
from open_rl.system.atomic import write_atomically
from open_rl.system.excerpt import excerpt
from open_rl.types import Episode, Group, Score, Task, TokenSequence, Turn

_GAPS = ".gaps.npy"
# A saved answer is only for people to read, and a code task's answer can hold megabytes of tests.
_ANSWER_CHARACTERS = 1000
_NAME = re.compile(rf"step_(\d+)(\.jsonl|{re.escape(_GAPS)})")


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step_{step:06d}.jsonl"


def save_groups(folder: Path, step: int, groups: Mapping[int, Group]) -> None:
    """Write one step's file atomically. `groups` is keyed by group number."""
    records = (r for number, group in groups.items() for r in _records(step, number, group))
    lines = (json.dumps(record, separators=(",", ":"), default=str) + "\n" for record in records)
    write_atomically(step_file(folder, step), "".join(lines))


def discard_from(folder: Path, first_step: int) -> None:
    """Delete the files of `first_step` and later steps, which a resumed run will repeat."""
    for name, file in _step_files(folder):
        if int(name[1]) >= first_step:
            file.unlink()


def free_disk_space(folder: Path, needed: int) -> int:
    """Delete the oldest files until they add up to `needed` bytes, and return how many went.

    Nothing is deleted if the disk would have too little room even without any of the files.
    """
    files = [(int(name[1]), file.stat().st_size, file) for name, file in _step_files(folder)]
    if not files or shutil.disk_usage(folder).free + sum(size for _, size, _ in files) < needed:
        return 0
    removed = 0
    for _, size, file in sorted(files):
        if needed > 0:
            file.unlink()
            needed, removed = needed - size, removed + 1
    return removed


def _step_files(folder: Path) -> list[tuple[re.Match[str], Path]]:
    return [(name, file) for file in folder.rglob("step_*") if (name := _NAME.fullmatch(file.name))]


def saved_steps(folder: Path) -> dict[int, Path]:
    """Return the files of training, or of one eval set, by step and oldest first."""
    names = (_NAME.fullmatch(file.name) for file in folder.glob("step_*.jsonl"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def saved_evaluations(folder: Path) -> dict[str, dict[int, Path]]:
    """Return the files of each eval set, by the set's name and then by step."""
    return {path.name: saved_steps(path) for path in sorted(folder.glob("eval/*/"))}


def load_groups(file: Path) -> dict[int, Group]:
    """Read a file that `save_groups` wrote. Of a task's columns, only the answer is restored."""
    groups: dict[int, Group] = {}
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        _add_record(groups, json.loads(line))
                except (ValueError, KeyError, TypeError) as error:
                    raise RunDirError(f"{file}, line {number}: damaged ({error!r})") from None
    except OSError as error:
        raise RunDirError(f"{file}: {error.strerror}") from None
    if not groups:
        raise RunDirError(f"{file}: it is empty")
    return groups


def has_field(file: Path, name: str) -> bool:
    """Return whether the file's records have this field.

    Files from earlier versions lack some fields, which `load_groups` fills with defaults.
    """
    with file.open("rb") as lines:
        return name in json.loads(next(filter(bytes.strip, lines)))


def save_gaps(folder: Path, step: int, gaps: np.ndarray) -> None:
    """Save a step's logprob gaps beside its rollouts.

    :param gaps: The trainer's logprob minus the sampler's, of shape [trained tokens], in the order
        of the episodes in the step's file.
    """
    data = io.BytesIO()
    np.save(data, gaps.astype(np.float32))
    write_atomically(step_file(folder, step).with_suffix(_GAPS), data.getvalue())


def load_gaps(file: Path, groups: Mapping[int, Group]) -> dict[tuple[int, int], np.ndarray]:
    """Return each trained episode's gaps by (group, sample), or nothing if none were saved.

    An episode's array has shape [trained tokens], and covers all of its sequences.
    """
    counts = {
        (number, sample): episode.trained_tokens
        for number, group in groups.items()
        for sample, episode in enumerate(group.episodes)
        if episode.status == "trained"
    }
    try:
        gaps = np.load(file.with_suffix(_GAPS))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, EOFError):
        raise RunDirError(f"{file.with_suffix(_GAPS)}: unreadable or damaged") from None
    if len(gaps) != sum(counts.values()):
        raise RunDirError(f"{file.with_suffix(_GAPS)} does not fit {file.name}")
    return dict(zip(counts, np.split(gaps, np.cumsum(list(counts.values()))), strict=False))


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
            "wrong": episode.score.wrong,
            "logged": episode.score.metrics,
            "truncated": episode.truncated,
            "policy_versions": episode.policy_versions,
            **_tokens(episode.sequences[0]),
        }
        if not (sample and np.array_equal(episode.prompt_ids, first)):  # Envs may vary it.
            record["prompt"] = episode.text.prompt or group.task.prompt
            record["prompt_ids"] = episode.prompt_ids.tolist()
        if not sample and (answers := reference_answers(group.task.columns)):
            record["answer"] = excerpt(" or ".join(answers), _ANSWER_CHARACTERS)
        if episode.interactive:
            forks = [
                {"prompt_ids": f.prompt_ids.tolist(), **_tokens(f)} for f in episode.sequences[1:]
            ]
            record |= {"messages": episode.text.messages, "limit": episode.limit, "forks": forks}
            record["turns"] = len(episode.turns)
            record["turn_details"] = [
                {
                    "reply_ids": turn.reply_ids.tolist(),
                    "reward": turn.reward,
                    "truncated": turn.truncated,
                }
                for turn in episode.turns
            ]
        if episode.status:
            record |= {"status": episode.status, "advantage": episode.advantage}
        yield record


def _tokens(sequence: TokenSequence) -> dict[str, Any]:
    return {
        "reply_ids": sequence.reply_ids.tolist(),
        "logprobs": sequence.logprobs.astype(float).round(7).tolist(),
        **({} if sequence.trained.all() else {"tool_mask": sequence.trained.astype(int).tolist()}),
    }


def _add_record(groups: dict[int, Group], record: dict[str, Any]) -> None:
    if record["group"] not in groups:
        columns, ids = {"answer": record.get("answer")}, np.array(record["prompt_ids"], np.int32)
        task = Task(record["origin"], record["prompt"], columns, ids)
        task.dataset = record.get("dataset", "")
        groups[record["group"]] = Group(task, [])
    group, messages = groups[record["group"]], record.get("messages", [])
    episode = _episode({"prompt_ids": group.task.prompt_ids, **record})
    episode.score = Score(
        record["reward"],
        record["rewards"],
        record["timed_out"],
        record["error"],
        wrong=record.get("wrong", False),
        extra=record.get("extra", {}),
        metrics=record.get("logged", {}),
    )
    episode.text.completion, episode.text.messages = record["completion"], messages
    episode.status, episode.advantage = record.get("status"), record.get("advantage")
    # A single-turn episode is saved without `limit`, since it can only hit the token limit.
    episode.limit = record.get("limit") or ("tokens" if record["truncated"] else None)
    episode.turns = _turns(record)
    episode.sequences += [_episode(fork).sequences[0] for fork in record.get("forks", [])]
    episode.text.prompt = record.get("prompt") if group.episodes else None
    group.episodes.append(episode)


def _turns(record: dict[str, Any]) -> list[Turn]:
    """Return the turns without their signals, which come back in the episode's sequences."""
    details = record.get("turn_details", [record | {"reward": 0.0}])
    if "messages" in record and "turn_details" not in record:
        # Files from before 0.8.0 say only how many turns there were.
        written = sum(message["role"] == "assistant" for message in record["messages"])
        details = [{"reply_ids": [], "truncated": False, "reward": 0.0}] * record.get(
            "turns", written or 1
        )
    versions = tuple(record["policy_versions"])
    return [
        Turn(np.array(turn["reply_ids"], np.int32), {}, versions, turn["truncated"], turn["reward"])
        for turn in details
    ]


def _episode(saved: dict[str, Any]) -> Episode:
    return Episode(
        saved["prompt_ids"], saved["reply_ids"], saved["logprobs"], saved.get("tool_mask")
    )

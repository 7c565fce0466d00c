"""Finds prompts that are repeated in the training data, or shared with an eval set."""

from collections.abc import Mapping, Sequence

from open_rl.types import Task


def report_overlap(
    train: Sequence[Task], evals: Mapping[str, Sequence[Task]], env: bool
) -> list[str]:
    """Return warnings about prompts that repeat in `train`, or are in both it and an eval set.

    Letter case, white space and system prompts are ignored. `env` says that the run has an
    environment, in which case tasks with different seeds count as different.
    """
    first: dict[int, Task] = {}
    repeats = [
        (task, original)
        for task in train
        if (original := first.setdefault(_fingerprint(task, env), task)) is not task
    ]
    lines = [_describe("train", repeats, len(train), "repeat an earlier one")]
    for name, tasks in evals.items():
        leaks = [(task, first[key]) for task in tasks if (key := _fingerprint(task, env)) in first]
        lines.append(_describe(f"eval/{name}", leaks, len(tasks), "are also trained on"))
    return [line for line in lines if line]


def _fingerprint(task: Task, by_seed: bool) -> int:
    if isinstance(task.prompt, str):
        text = task.prompt
    else:
        text = " ".join(m["content"] for m in task.prompt if m["role"] in ("user", "tool"))
    # A task may have no prompt, since an environment can build its problem from the row.
    words = (text or repr(task.columns)).casefold().split()
    return hash((*words, repr(task.columns.get("seed")) if by_seed else None))


def _describe(name: str, pairs: list[tuple[Task, Task]], total: int, finding: str) -> str:
    examples = "; ".join(f"{task.origin} = {original.origin}" for task, original in pairs[:3])
    return f"{name}: {len(pairs):,} of {total:,} prompts {finding} ({examples})" if pairs else ""

"""The `reasoning_gym` environment, which generates a problem from each row's seed."""

import copy
import decimal
import math
import os
import pickle
import random
import re
import threading
from functools import lru_cache
from typing import Any

import numpy as np

from open_rl.envs.env import Env, Feedback
from open_rl.errors import ConfigError, DataError, OpenRLError, nearest

INSTRUCTION = "Give your final answer, and nothing else, between <answer> and </answer>."
RUNS_THE_ANSWER = "its scorer runs the model's answer as Python"
# These tasks are unsafe to score or have a reward that is easy to hack. The value is the reason.
REFUSED = {
    "intermediate_integration": RUNS_THE_ANSWER,
    "polynomial_multiplication": RUNS_THE_ANSWER,
    "simple_integration": RUNS_THE_ANSWER,
    "puzzle24": f"{RUNS_THE_ANSWER}, and gives full marks to 6*4*1*1 whatever the numbers",
    "coin_flip": "its scorer gives full marks to the answer 0",
    "game_of_life_halting": "its scorer gives full marks to any answer",
    "composite": "it may hold tasks that are refused. Mix tasks with a task column instead",
}
# For these tasks, an answer that does not match the pattern gets 0 without reaching the scorer.
ANSWER_FORMS = {
    # These scorers call `eval`, so an answer must not be able to name a function or take a power.
    "binary_matrix": r"[0-9\s]+",
    "countdown": r"(?!.*[*/]\s*[*/])[-+*/()0-9 ]+",
    "n_queens": r"[Q_\s]+",
    "spiral_matrix": r"[0-9\s]+",
    "string_insertion": r"[A-E]+",
    # These scorers give full marks to NaN.
    "complex_arithmetic": r"[^nN]+",
    "number_sorting": r"[^nN]+",
}
# These datasets hold a fixed number of problems, so they are built BLOCK problems at a time. The
# others can generate any index, from Random(seed + index).
FINITE = {"acre", "gsm_symbolic", "list_functions", "word_ladder"}
BLOCK = 10
# These tasks draw from a set of strings, whose order depends on the process's hash seed.
HASH_ORDERED = {"isomorphic_strings", "ransom_note"}
# `_problem` seeds the global random generators, so only one thread may run it at a time.
_generating = threading.Lock()


class ReasoningGym(Env):
    """Poses one problem, and scores the reply with the task's own scorer.

    :param task: The reasoning-gym task, for rows that have no `task` column.
    :param config: That task's settings, for rows that have no `config` column.
    :param partial_credit: If false, any score below 1 becomes 0.
    """

    def __init__(
        self, task: str = "", config: dict[str, Any] | None = None, partial_credit: bool = True
    ) -> None:
        try:
            import reasoning_gym  # noqa: F401
        except ImportError as error:
            raise OpenRLError(f'{error}: pip install "reasoning-gym==0.1.25"') from error
        if config and not task:
            raise ConfigError("reasoning_gym: config needs the task that it is for")
        self.task, self.config, self.partial_credit = task, config, partial_credit

    def reset(self, row: dict[str, Any]) -> str:
        task = row.get("task") or self.task
        config = row.get("config") or (self.config if task == self.task else None) or {}
        # The seed is checked as text, because the cells of a CSV file are text.
        seed = str(row.get("seed"))
        if not seed.isdecimal() or int(seed) >= 2**32:
            raise DataError(f"reasoning_gym: a row needs a seed from 0 to 2^32 - 1, not {seed}")
        with _generating:
            self.dataset, self.entry = _problem(task, pickle.dumps(config), int(seed))
        self.answer_form = ANSWER_FORMS.get(task, r".+")
        return f"{self.entry['question'].rstrip()}\n\n{INSTRUCTION}"

    def step(self, reply: str) -> Feedback:
        _, opened, answer = reply.rpartition("</answer>")[0].rpartition("<answer>")
        score = self._score(answer.strip()) if opened else 0.0
        return Feedback(reward=score if self.partial_credit else float(score >= 1), done=True)

    def _score(self, answer: str) -> float:
        if not re.fullmatch(self.answer_form, answer, re.DOTALL):
            return 0.0
        try:
            # The entry is copied because the group shares it, and some scorers modify it.
            score = float(self.dataset.score_answer(answer, copy.deepcopy(self.entry)))
        except Exception:  # Several scorers raise on an answer that they cannot parse.
            return 0.0
        return score if math.isfinite(score) else 0.0


@lru_cache(maxsize=256)
def _problem(task: str, config: bytes, seed: int) -> tuple[Any, dict[str, Any]]:
    """Return a dataset and its entry for `seed`. `config` is pickled to make it a cache key."""
    # Some generators use the global random state or set the decimal precision. Both are restored.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        index = seed % BLOCK if task in FINITE else seed
        build = _dataset.__wrapped__ if task in FINITE else _dataset
        dataset = build(task, config, seed - index)
        random.seed(seed)
        np.random.seed(seed)
        with decimal.localcontext():
            return dataset, dataset[index]
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@lru_cache(maxsize=256)
def _dataset(task: str, config: bytes, seed: int) -> Any:
    """Build a task's dataset, or raise ConfigError if the task or its config is not usable."""
    from reasoning_gym.factory import DATASETS, create_dataset

    if task in REFUSED:
        raise ConfigError(f"reasoning_gym: {task} is refused, because {REFUSED[task]}")
    if task not in DATASETS:
        hint = nearest(str(task), sorted(DATASETS.keys() - REFUSED.keys()))
        raise ConfigError(f"reasoning_gym: there is no task {task!r}; {hint}")
    if task in HASH_ORDERED and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        raise ConfigError(f"reasoning_gym: set PYTHONHASHSEED=0, so that workers agree on {task}")
    try:
        return create_dataset(task, seed=seed, size=BLOCK, **pickle.loads(config))
    except (AssertionError, TypeError, ValueError) as error:
        keys = ", ".join(sorted(DATASETS[task][1].__dataclass_fields__.keys() - {"seed", "size"}))
        raise ConfigError(f"reasoning_gym: config of {task}: {error}. It takes {keys}") from error

"""Runs and scores a made-up reply, so that a broken env or reward fails before a run."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from open_rl.chat.template_format import QUESTION, RESULT
from open_rl.chat.transcript import Transcript
from open_rl.config import Config
from open_rl.data.rows import reference_answers
from open_rl.errors import DataError, EnvError, RewardError
from open_rl.model.source import ModelSource
from open_rl.rewards.routing import Reward
from open_rl.rewards.scorer import Scorer
from open_rl.rollout.episode_runner import EpisodeRunner
from open_rl.rollout.turns import EpisodeLimits
from open_rl.run.preflight.envs import check_env
from open_rl.types import Conversation, Task, Turn

# A reference can be megabytes of tests, which would be costly to tokenise.
_REPLY_CHARACTERS = 10_000


async def try_episodes(
    config: Config,
    model: ModelSource,
    tasks: Sequence[Task],
    train: Sequence[Task],
    rewards: Sequence[Reward],
    episode_runner: EpisodeRunner,
    scorer: Scorer,
    limits: EpisodeLimits,
) -> None:
    """Try the first task, and the first task to which each reward applies."""
    firsts = (next((t for t in tasks if r.applies_to(t.columns)), tasks[0]) for r in rewards)
    chosen = {id(task): task for task in (tasks[0], *firsts)}
    async with episode_runner, scorer:
        if episode_runner.tools:
            _require_tool_results(model, Conversation([QUESTION], episode_runner.tools))
        for task in chosen.values():
            (text, *_) = [*reference_answers(task.columns), "42"]
            (ids,) = model.chat.codec.encode_segments([text[:_REPLY_CHARACTERS]], first=False)

            async def generate(context: np.ndarray, *_: object, ids: np.ndarray = ids) -> Turn:
                reply = np.array([*ids, *(model.stop_ids or [0])[:1]])
                return Turn.of(reply, np.zeros(len(reply)))

            # A task from an eval set may have a longer prompt than the limits of training allow.
            room = max(limits.prompt_tokens, len(task.prompt_ids))
            own_limits = replace(limits, prompt_tokens=room, turns=2)
            episode = await episode_runner.run_episode(task, generate, own_limits)
            attempt = f"the reply {text!r:.60} to {task.origin} failed"
            if episode.score.failed or episode.limit == "time":
                cause = episode.score.error or "env: it passed rollout.max_seconds"
                raise EnvError(f"running {attempt}: {cause}")
            # With only two replies, a function that returns a pair would pass for a correct one.
            replies = [episode] * min(config.rollout.samples_per_prompt, 3)
            (score, *_) = await scorer.score(task, replies, limits.tokens)
            if score.failed:
                cause = score.error or "it passed its `timeout`"
                raise RewardError(f"reward: scoring {attempt}: {cause}")
        await check_env(config, train, rewards, episode_runner, limits)


def _require_tool_results(model: ModelSource, conversation: Conversation) -> None:
    transcript = Transcript(model.chat, conversation)
    transcript.add_turn(np.empty(0, np.int32))
    transcript.add_messages([RESULT | {"name": "probe"}])
    try:
        transcript.context()
    except DataError as error:
        raise EnvError(f"tools: a tool's result cannot follow a sampled turn: {error}") from None

"""Runs one episode: a single turn, a conversation with tools and an env, or an agent loop.

The sampler is called from here. Tools, envs and agent loops run in worker processes.
"""

from typing import Any, Self

import numpy as np

from open_rl.chat.reasoning import OPEN, after_reasoning, split_reasoning
from open_rl.chat.tool_calls import Call, Parser, find_parser
from open_rl.chat.transcript import Transcript
from open_rl.data.messages import conversation_of, tool_name
from open_rl.envs.env import LimitReached
from open_rl.envs.settings import EnvSettings
from open_rl.envs.workers.agent_loop import Request, Sampled
from open_rl.envs.workers.handle import EnvHandle, open_env_handle
from open_rl.envs.workers.pool import EnvPool
from open_rl.envs.workers.probe import Probe
from open_rl.errors import DataError, EnvError
from open_rl.model.source import ModelSource
from open_rl.rollout.turns import TOKEN_KEYS, EpisodeLimits, Generate, TurnSampler
from open_rl.types import Conversation, Episode, Message, Task, Turn

# The most attempts at an episode whose env worker crashes and whose state cannot be replayed.
_MAX_STARTS = 5


class EpisodeRunner:
    """Runs episodes. A failure or a limit ends only its own episode, and is recorded there.

    Entering starts the env workers. `settings` is None if the run has neither tools nor an env.
    """

    def __init__(self, model: ModelSource, settings: EnvSettings | None) -> None:
        self._chat, self._vocabulary = model.chat, model.config.vocab_size
        self._has_env = bool(settings and settings.env.name)
        self._compares_openings = self._has_env and settings and settings.env.check_same_problem
        self._pool = EnvPool(settings) if settings else None
        # These are the schemas of the config's tools, known once the workers have started.
        self.tools: list[dict[str, Any]] = []
        self._is_agent_loop = False

    async def __aenter__(self) -> Self:
        try:
            if self._pool:
                self.tools, self._is_agent_loop = await self._pool.describe(self._chat.tokenizer)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._pool:
            self._pool.close()

    async def run_episode(self, task: Task, generate: Generate, limits: EpisodeLimits) -> Episode:
        """Return the episode. Its score holds only what the env gave; the rewards come later."""
        for _ in range(_MAX_STARTS):
            turns = TurnSampler(generate, limits, task.prompt_ids)
            episode = turns.episode
            if self._pool is None:
                episode.text.completion = self._text(await turns.sample(task.prompt_ids))
                break
            async with open_env_handle(self._pool) as env:
                await self._interact(task, turns, env)
            episode.text.opening = env.opening if self._compares_openings else None
            if not env.must_restart:
                break
        return episode

    async def probe(self, task: Task, limits: EpisodeLimits) -> Probe:
        """Begin an episode that nothing samples, and report how it began."""
        assert self._pool is not None
        async with open_env_handle(self._pool) as env:
            try:
                return await env.act("probe", *self._opening_arguments(task, limits))
            finally:
                await env.close(failed=True)

    def _opening_arguments(self, task: Task, limits: EpisodeLimits) -> tuple[Any, ...]:
        """Return the arguments with which a worker opens the episode."""
        if not self._is_agent_loop:
            return task.columns, limits.prompt_tokens
        return (
            {"row": task.columns, "prompt": task.prompt, "prompt_ids": task.prompt_ids.tolist()},
        )

    async def _interact(self, task: Task, turns: TurnSampler, env: EnvHandle) -> None:
        """Run the turns and close the env, then put the env's reward or error in the score."""
        episode, score = turns.episode, turns.episode.score
        try:
            await (self._run_agent_loop if self._is_agent_loop else self._converse)(
                task, turns, env
            )
        except LimitReached as reached:
            episode.limit = reached.args[0]
        except TimeoutError:
            episode.limit = "time"
        except (EnvError, DataError) as error:
            score.error = f"env: {error}"
        if not self._is_agent_loop:
            earned = [turn.reward for turn in episode.turns]
            score.reward = sum(earned, 0.0) if self._has_env or any(earned) else None
        elif episode.limit and score.reward is None:
            score.reward = (
                0.0  # With None, the policy could avoid a bad reward by running past a limit.
            )
        if not episode.turns:  # The policy never acted, so the episode must abstain.
            score.timed_out = episode.limit == "time"
            score.error = score.error or (None if score.timed_out else "env: it sampled no turn")
        final = None
        try:
            final = await env.close(failed=bool(score.error or score.timed_out))
        except TimeoutError:
            score.timed_out = True
        except EnvError as error:
            score.error = score.error or f"env: {error}"
        void = score.error or score.timed_out
        score.reward = (
            None if void or final is None or score.reward is None else score.reward + final
        )
        if self._has_env or score.reward is not None:
            score.parts["env"] = score.reward

    async def _converse(self, task: Task, turns: TurnSampler, env: EnvHandle) -> None:
        """Alternate between the policy's turns and the answers of the tools or the env."""
        episode = turns.episode
        opening, own_tools = await env.act("open", *self._opening_arguments(task, turns.limits))
        assert not isinstance(task.prompt, str)
        episode.text.prompt = _joined(task.prompt, opening) if opening else None
        conversation = conversation_of(episode.text.prompt or task.prompt, task.columns, self.tools)
        conversation.tools = [*(conversation.tools or ()), *own_tools]
        if not any(message["role"] == "user" for message in conversation.messages):
            raise EnvError(f"{task.origin} has no prompt, and `reset` returned none")
        transcript, parse = Transcript(self._chat, conversation), self._parser(conversation)
        offered = [tool_name(schema) for schema in conversation.tools]
        while True:
            turn = await turns.sample(transcript.context())
            text = self._text(turn)
            # A tool call inside the model's reasoning is only a thought, so it is not run.
            _, answer = split_reasoning(OPEN * transcript.opens_reasoning + text)
            said, calls = parse(answer) if parse else (answer, [])
            episode.text.completion = text.removesuffix(answer) + said
            episode.text.opens_reasoning = transcript.opens_reasoning
            episode.text.messages.append(_as_message(episode.text.completion, calls))
            if calls and turn.truncated:
                return
            feedback = await (
                env.act("use_tools", calls, offered)
                if calls
                else env.act("step", after_reasoning(said).strip())
            )
            episode.text.messages += feedback.observation
            turn.reward = feedback.reward or 0.0
            if feedback.done or turn.truncated:
                return
            transcript.add_turn(turn.reply_ids[:-1])
            transcript.add_messages(feedback.observation)

    async def _run_agent_loop(self, task: Task, turns: TurnSampler, env: EnvHandle) -> None:
        """Serve the sampling requests of a user's agent loop, until the loop returns its result."""
        episode = turns.episode
        asked = await env.act("open", *self._opening_arguments(task, turns.limits))
        while isinstance(asked, Request):
            ids = [*asked.token_ids, *asked.stop_ids]
            if not (asked.token_ids and 0 <= min(ids) <= max(ids) < self._vocabulary):
                raise EnvError(f"sample needs token ids from 0 to {self._vocabulary - 1:,}")
            try:
                turn = await turns.sample(np.array(asked.token_ids, np.int32), *asked[1:])
            except LimitReached as reached:  # The loop is told, and may still return.
                episode.limit = reached.args[0]
                if isinstance(asked := await env.act("resume", reached), Request):
                    return
            else:
                episode.text.completion = self._text(turn)
                reply = (
                    turn.reply_ids.tolist(),
                    turn.signals["logprobs"].tolist(),
                    episode.text.completion,
                )
                asked = await env.act("resume", Sampled(*reply, turn.truncated))
        if asked.keys() & TOKEN_KEYS:
            turns.keep_only(asked)
        episode.score.reward = asked.pop("reward", None)
        episode.score.extra = {key: value for key, value in asked.items() if key not in TOKEN_KEYS}

    def _parser(self, conversation: Conversation) -> Parser | None:
        """Return the parser for the template's syntax of tool calls, or None without tools."""
        if not conversation.tools:
            return None
        told = any(message["role"] == "system" for message in conversation.messages)
        if not (told or self._chat.template_format(conversation).shows_tools):
            raise EnvError(
                "the chat template does not show the model its tools. Set chat.template, or "
                "describe them in data.system_prompt"
            )
        return find_parser(self._chat, conversation)

    def _text(self, turn: Turn) -> str:
        return self._chat.decode(turn.reply_ids if turn.truncated else turn.reply_ids[:-1])


def _joined(prompt: list[Message], opening: list[Message]) -> list[Message]:
    """Append the env's opening. Many templates refuse two user messages in a row, so they merge."""
    if not (prompt and prompt[-1]["role"] == opening[0]["role"] == "user"):
        return [*prompt, *opening]
    both = f"{prompt[-1]['content']}\n\n{opening[0]['content']}"
    return [*prompt[:-1], prompt[-1] | {"content": both}, *opening[1:]]


def _as_message(content: str, calls: list[Call]) -> Message:
    made = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
        if not call.problem
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})

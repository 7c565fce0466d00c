"""A guessing game, served on loopback by the real OpenEnv library."""

import os
import random
import socket
import threading
import time
from contextlib import contextmanager

from pydantic import field_validator


def guessing_app(mcp, max_sessions, ignores_seed):
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")
    from fastmcp import FastMCP
    from openenv.core import env_server as lib

    class Guess(lib.Action):
        guess: str

        @field_validator("guess")
        @classmethod
        def is_polite(cls, guess):
            if guess == "rude":
                raise ValueError("be polite")
            return guess

    class Hint(lib.Observation):
        hint: str
        guesses: int = 0

    class Game(lib.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = property(lambda self: lib.State(step_count=self.guesses))  # Raises before reset.

        def reset(self, seed=None, **kwargs):
            seed = random.randrange(1000) if ignores_seed else seed
            self.secret, self.guesses = str(seed % 10), 0
            return Hint(hint=f"Guess digit {seed}.", metadata={"secret": self.secret})

        def step(self, action, **kwargs):
            if action.guess == "illegal":
                raise ValueError("illegal move")
            self.guesses += 1
            won = action.guess == self.secret
            hint = "Right." if won else "Wrong."
            return Hint(hint=hint, guesses=self.guesses, reward=1 if won else -0.25, done=won)

    class ToolGame(lib.MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = lib.State()
        _step_impl = None

        def __init__(self):
            tools = FastMCP("game")

            @tools.tool
            def guess(digit: int) -> str:
                """Guess the digit."""
                self.won = digit == self.secret
                return "Right." if self.won else "Wrong."

            super().__init__(tools)

        def reset(self, seed=None, **kwargs):
            self.secret, self.won = seed % 10, False
            return Hint(hint=f"Guess digit {seed}.")

        async def step_async(self, action, **kwargs):
            observation = await super().step_async(action)
            observation.reward, observation.done = float(self.won), self.won
            return observation

    classes = (
        (ToolGame, lib.CallToolAction, lib.CallToolObservation) if mcp else (Game, Guess, Hint)
    )
    return lib.create_fastapi_app(*classes, max_concurrent_envs=max_sessions)  # It has no web UI.


@contextmanager
def openenv_server(mcp=False, max_sessions=64, port=0, ignores_seed=False, **serving):
    """Gives the URL of a real OpenEnv server on loopback. Its game is to guess `seed % 10`.

    The action is {"guess": "3"}: 1 and done if right, else -0.25. With `mcp`, it is the tool
    `guess(digit)`: 1 and done if right, else 0.
    """
    import uvicorn

    server = uvicorn.Server(
        uvicorn.Config(guessing_app(mcp, max_sessions, ignores_seed), log_config=None, **serving)
    )
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()

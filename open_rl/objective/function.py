"""Loads a surrogate or an advantage function, and calls it with the arguments that it names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from open_rl.config.objective import ObjectiveConfig
from open_rl.errors import ConfigError, OpenRLError, nearest
from open_rl.system import user_code

# These keys of the objective have an effect only if a function takes an argument of that name.
SETTINGS = ("clip_low", "clip_high", "dual_clip", "tau_positive", "tau_negative")


class ObjectiveFunction:
    """The built-in function or user's `FILE.py:FUNCTION` that `objective.<key>` names.

    The function may take any of `inputs`, which each call provides, and any of `SETTINGS` and
    `objective.options`. Its signature is checked on loading, and a failed call raises `error`.
    """

    def __init__(
        self,
        config: ObjectiveConfig,
        key: str,
        builtins: Mapping[str, Callable[..., Any]],
        inputs: Collection[str],
        error: type[OpenRLError],
    ) -> None:
        name, setting = getattr(config, key), f"objective.{key}"
        self._label, self._error = f"{setting}: {name}", error
        self._function = builtins.get(name) or user_code.load(name, setting, builtins, ConfigError)
        if taken := config.options.keys() & {*inputs, *SETTINGS}:
            raise ConfigError(f"objective.options: the name {min(taken)} is taken")
        settings = {key: getattr(config, key) for key in SETTINGS} | config.options
        parameters = inspect.signature(self._function).parameters
        self.takes = set(parameters)
        self._settings = {name: settings[name] for name in self.takes & settings.keys()}
        offered = [*inputs, *settings]
        for name, parameter in parameters.items():
            optional = parameter.default is not parameter.empty
            # The config's value would silently override the function's own default.
            if optional and name in SETTINGS and parameter.default != settings[name]:
                raise ConfigError(
                    f"{self._label} has its own default for {name}, but would get "
                    f"{settings[name]}; set objective.{name}"
                )
            if not (optional or name in offered or parameter.kind == parameter.VAR_KEYWORD):
                hint = nearest(name, offered)
                raise ConfigError(f"{self._label} takes {name!r}, which nothing gives; {hint}")

    def __call__(self, **inputs: Any) -> Any:
        wanted = {name: value for name, value in inputs.items() if name in self.takes}
        try:
            return self._function(**wanted, **self._settings)
        except Exception as error:
            raise self.fault(f"failed: {user_code.describe(error)}") from None

    def fault(self, what: str) -> OpenRLError:
        """Return an error that names the config key and the function, followed by `what`."""
        return self._error(f"{self._label} {what}")

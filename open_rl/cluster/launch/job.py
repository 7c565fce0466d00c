"""The parts of a job that all schedulers share: its name, its command and its frozen config."""

import math
import re
from contextlib import suppress

import yaml

from open_rl.cluster.placement import place
from open_rl.config import Config
from open_rl.errors import ConfigError
from open_rl.storage.run_dir import RunDir
from open_rl.system.user_code import GIVEN_FROM_PYTHON

# A job passes these arguments to Python. It must call only the command, never one of our modules,
# because open_rl may be upgraded while the job waits in the queue.
TRAIN = "-m open_rl train"


class _QuotingDumper(yaml.SafeDumper):
    """Writes every scalar but a plain word in double quotes, where any character can be escaped."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[\w./+-]+", value)
        return super().represent_scalar(tag, value, style if plain else '"')


def freeze(config: Config) -> str:
    """Return the config as YAML that a job can carry, so that later edits do not affect the job.

    Each value takes one line. `$` and `{{` are escaped, so that no shell or template expands them.
    """
    if names := config.object_names:
        raise ConfigError(f"{names[0]} {GIVEN_FROM_PYTHON}")
    settings = config.model_dump(mode="json", exclude_unset=True)
    text = yaml.dump(settings, Dumper=_QuotingDumper, sort_keys=False, width=math.inf)
    return text.replace("$", r"\x24").replace("{{", r"{\x7b")


def with_gpus(config: Config, *, available: bool = True) -> Config:
    """Return `config` with `resources.gpus_per_node` set, or raise ConfigError if it is too low.

    The default is the fewest GPUs that hold the ranks and the actors, or 0 if the cluster has no
    GPUs `available`.
    """
    given = config.resources.gpus_per_node
    *fewer, most = [given] if given is not None else range(1, 9) if available else [0]
    for gpus in fewer:
        with suppress(ConfigError):
            return _placed(config, gpus)
    return _placed(config, most)


def _placed(config: Config, gpus: int) -> Config:
    place(config.resources, config.sampler, gpus)
    resources = config.resources.model_copy(update={"gpus_per_node": gpus})
    return config.model_copy(update={"resources": resources})


def job_name(run_dir: RunDir) -> str:
    """Return the name of the run folder, reduced to what every scheduler accepts."""
    return re.sub(r"[^A-Za-z0-9]+", "-", run_dir.path.name)[:60].strip("-") or "open-rl"

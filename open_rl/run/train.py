"""`open_rl.train`, the one call behind `open-rl train`.

The heavy imports wait until they are needed, so that a wrong config is refused at once.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from open_rl.config import Config
from open_rl.config.file import ConfigLike, as_config
from open_rl.errors import ConfigError
from open_rl.storage.run_dir import RunDir
from open_rl.system.library_settings import library_settings
from open_rl.system.signals import StopRequest
from open_rl.system.terminal import say

if TYPE_CHECKING:
    from olmo_core.train.callbacks import Callback

    from open_rl.run.inputs import Inputs

LISTED_ROWS = 20


def train(
    config: ConfigLike,
    overrides: Sequence[str] = (),
    *,
    callbacks: "Mapping[str, Callback] | None" = None,
) -> RunDir:
    """Train a model, or resume the run that `run_dir` holds, and export the result.

    :param config: The path of a YAML file, a dict with the same keys, or a `Config`. A dict may
        hold functions, env classes, lists of rows and datasets where YAML has names.
    :param overrides: Settings that replace the config's own, such as ``"optim.lr=3e-6"``.
    :param callbacks: OLMo-core callbacks by name, to run beside the usual ones on every rank.
    :returns: The run folder. Its `hf` is the final model, and its `metrics` is metrics.jsonl.
    :raises OpenRLError: If the run fails. `Stopped` means that a signal ended it at a checkpoint.
    """
    settings, run_dir = open_run(config, overrides)
    with library_settings(), (stop := StopRequest()).listening():
        if callbacks is not None:
            _check_callbacks(callbacks)
        if os.environ.get("RANK", "0") != "0":
            from open_rl.run.rank import follow_rank_zero

            follow_rank_zero(settings.resources, callbacks)
            return run_dir

        from open_rl.cluster.follower import Follower
        from open_rl.cluster.gpus import require_usable_gpus
        from open_rl.cluster.nodes import node_number

        require_usable_gpus(settings)  # Sizing checks this too, but only once all the data is read.
        if number := node_number(settings.resources):
            Follower().serve(number, run_dir.nodes, settings.resources.timeout)
            return run_dir
        inputs = check_run(settings, run_dir)

        from open_rl.run.leader import lead

        lead(inputs, callbacks or {}, stop)
    return run_dir


def open_run(config: ConfigLike, overrides: Sequence[str]) -> tuple[Config, RunDir]:
    """Return the config and its folder. By default, that is named after the file or the model."""
    settings = as_config(config, overrides)
    if settings.run_dir is None:
        name = Path(config).stem if isinstance(config, str | Path) else Path(settings.model).name
        settings = settings.model_copy(update={"run_dir": f"runs/{name}"})
    run_dir = RunDir(str(settings.run_dir))
    return run_dir.resumed(settings), run_dir


def check_run(config: Config, run_dir: RunDir) -> "Inputs":
    """Make every check that needs no weights, and tell the user of anything unusual."""
    run_dir.require_fit_for(config)
    run_dir.require_intact_checkpoint()

    from open_rl.data.overlap import report_overlap
    from open_rl.run.inputs import Fingerprints, Inputs
    from open_rl.run.plan import make_plan

    plan = make_plan(config, revisions=Fingerprints.of_run(run_dir).revisions)
    inputs = Inputs(plan, run_dir)
    skipped = [rows.describe(LISTED_ROWS) for rows in plan.skipped]
    overlap = report_overlap(plan.train, plan.eval, env=bool(config.env.name))
    for line in (*inputs.compare(), *skipped, *overlap):
        say(line)
    return inputs


def _check_callbacks(callbacks: object) -> None:
    from olmo_core.train.callbacks import Callback

    values = callbacks.values() if isinstance(callbacks, Mapping) else [None]
    if not all(isinstance(value, Callback) for value in values):
        raise ConfigError("callbacks: expected a dict from names to OLMo-core Callback objects")

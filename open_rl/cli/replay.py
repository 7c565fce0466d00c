"""`open-rl replay` trains on a saved step again, and prints its metrics beside the logged ones."""

import json
import sys
from argparse import Namespace

from open_rl.config.file import load_config
from open_rl.errors import ConfigError
from open_rl.storage.run_dir import RunDir, differences

_REPLAY_MAY_CHANGE = ("objective", "teacher", "trainer", "optim.lr", "optim.max_grad_norm")


def run(args: Namespace) -> None:
    run_dir = RunDir(args.run_dir)
    run_dir.require_known_format()
    for key in (override.partition("=")[0] for override in args.overrides):
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in _REPLAY_MAY_CHANGE)):
            raise ConfigError(f"{key}: a replay can change only {', '.join(_REPLAY_MAY_CHANGE)}")
    original = load_config(run_dir.config)
    # The saved config lists every key of the objective, and those values would override a new
    # preset. Keep only the keys in which the run departed from its own preset.
    own = {k: v for k, v in original.objective if k == "name" or original.objective.departs_in(k)}
    changed = load_config(run_dir.config, [f"objective={json.dumps(own)}", *args.overrides])
    for change in differences(original.model_dump(), changed.model_dump()):
        print(change, file=sys.stderr)

    # Importing torch takes seconds, so bad arguments are refused first.
    from open_rl.run.replay import replay
    from open_rl.storage.metrics_log import read_metrics

    replayed = replay(run_dir, args.step, original, changed)
    if args.json:
        print(json.dumps({"step": args.step} | dict(sorted(replayed.items()))))
        return
    logged = read_metrics(run_dir.metrics)[0].get(args.step, {})
    print(f"{f'step {args.step}':32}{'logged':>14}{'replayed':>14}")
    for name, value in sorted(replayed.items()):
        if name.startswith(("loss/", "optim/", "parity/", "samples/", "tokens/")):
            before = "" if logged.get(name) is None else f"{logged[name]:.6g}"
            print(f"{name:32}{before:>14}{value:>14.6g}")

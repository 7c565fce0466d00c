"""`open-rl dashboard` saves a wandb workspace that shows how runs are doing."""

import os
from argparse import Namespace
from pathlib import Path

from open_rl.config import WandbConfig
from open_rl.config.file import load_config
from open_rl.errors import ActorError, ConfigError
from open_rl.system.processes import private_folder
from open_rl.system.terminal import say
from open_rl.system.worker import Worker

# The command gives up first, because after 19 s wandb would blame its own process for an outage.
_SECONDS = 15.0


def run(args: Namespace) -> None:
    if args.file and "=" in args.file and not Path(args.file).exists():
        raise ConfigError(f"{args.file}: dashboard takes no key=value; use --project and --entity")
    config = (load_config(args.file).wandb if args.file else None) or WandbConfig()
    entity, project = args.entity or config.entity, args.project or config.project
    if args.dry_run:
        from open_rl.report.wandb.dashboard import build_workspace, describe

        workspace = build_workspace(entity or "<your default entity>", project, args.name)
        say(f"Would save {args.name!r} in {workspace.entity}/{project}:")
        say("\n".join(describe(workspace)))
        return
    url, new = _save(entity, project, args.name)
    if not new:
        say(f"{args.name!r} exists, and is left as it is. Delete it or give --name for a new one.")
    say(url)


def _save(entity: str | None, project: str, name: str) -> tuple[str, bool]:
    """Save the workspace from a worker process, which can be stopped if wandb hangs.

    Return the workspace's URL, and whether the workspace is new.
    """
    with private_folder() as scratch:
        target, env = "open_rl.report.wandb.dashboard:Dashboard", {"TMPDIR": str(scratch)}
        worker = Worker("wandb", target, log=Path(os.devnull), env=env)
        try:
            return worker.submit("save", entity, project, name).result(_SECONDS)
        except TimeoutError:
            problem = f"its server is out of reach or failing, and {_SECONDS:g} s have passed"
            raise ConfigError(f"wandb: {problem}; check the network and WANDB_BASE_URL") from None
        except (ActorError, RuntimeError):
            raise ConfigError("wandb: its client failed; --dry-run checks the install") from None
        finally:
            worker.stop()

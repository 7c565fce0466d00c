"""Builds a Beaker experiment and submits it. beaker-py is optional, so it is imported on use."""

import posixpath
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import yaml

from open_rl.cluster.launch.job import TRAIN, freeze, job_name, with_gpus
from open_rl.config import Config
from open_rl.errors import ClusterError, ConfigError, listing
from open_rl.storage.run_dir import RunDir
from open_rl.system.terminal import say

if TYPE_CHECKING:
    from beaker import BeakerExperimentSpec

# The submitting machine may not mount Weka, the cluster's shared file system, so the config travels
# in the spec as an environment variable.
CONFIG_VARIABLE = "OPEN_RL_CONFIG"
COMMAND = f"printenv {CONFIG_VARIABLE} > /tmp/config.yaml && exec python {TRAIN} /tmp/config.yaml"


class _BlockDumper(yaml.SafeDumper):
    """Writes multi-line strings as YAML blocks, so that a printed spec's config is readable."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def launch(config: Config, run_dir: RunDir, *, dry_run: bool) -> None:
    """Submit the run to Beaker or, with `dry_run`, only print its spec."""
    _require_complete(config)
    spec = build_spec(with_gpus(config), job_name(run_dir))
    if dry_run:
        print(yaml.dump(spec.to_json(), Dumper=_BlockDumper, sort_keys=False, width=100), end="")
    else:
        say(f"Submitted {_submit(spec, config.beaker.workspace)}")


def _require_complete(config: Config) -> None:
    """Raise a ConfigError that lists every setting which Beaker lacks or cannot use."""
    beaker, problems = config.beaker, []
    if not beaker.image:
        problems.append("beaker.image: name the image built from beaker/Dockerfile, as USER/NAME")
    kept = {"run_dir": config.run_dir, "checkpoint.copy_to": config.checkpoint.copy_to}
    for key, path in kept.items():
        folder = PurePosixPath(posixpath.normpath(path or "."))
        in_bucket = key != "run_dir" and "://" in str(path)
        if path and not (in_bucket or any(map(folder.is_relative_to, beaker.weka.values()))):
            problems.append(
                f"{key}: {folder} is on no Weka mount, so it would be lost with the container. "
                f"Set both, as in beaker.weka.BUCKET=/weka {key}=/weka/USER/NAME"
            )
    if len(set(beaker.weka.values())) < len(beaker.weka):
        problems.append("beaker.weka: two buckets have one mount path")
    names = [CONFIG_VARIABLE, *beaker.env, *beaker.secrets]
    problems += [f"beaker: {name} is set twice" for name in set(names) if names.count(name) > 1]
    if problems:
        raise ConfigError(f"cannot launch on Beaker:{listing(problems)}")


def build_spec(config: Config, name: str) -> "BeakerExperimentSpec":
    """Return an experiment with one replica per node, which Beaker resumes after preemption."""
    try:
        from beaker import BeakerDataMount, BeakerEnvVar, BeakerExperimentSpec, BeakerTaskResources
    except ImportError:
        raise ClusterError('beaker-py is missing: pip install "beaker-py>=2.8,<3"') from None

    beaker, gpus = config.beaker, config.resources.gpus_per_node
    as_one_job: dict[str, Any] = {
        "replicas": config.resources.nodes,
        "leader_selection": True,
        "host_networking": True,
        "propagate_failure": True,
        "propagate_preemption": True,
        "synchronized_start_timeout": "90m",
    }
    values = {**beaker.env, CONFIG_VARIABLE: freeze(config)}
    return BeakerExperimentSpec.new(
        budget=beaker.budget,
        task_name=name,
        description=f"open-rl: {name}",
        beaker_image=beaker.image,
        cluster=beaker.clusters or None,
        priority=beaker.priority,
        min_runtime=beaker.min_runtime,
        auto_resume=True,
        command=["sh", "-c", COMMAND],
        env_vars=[
            *(BeakerEnvVar(variable, secret=secret) for variable, secret in beaker.secrets.items()),
            *(BeakerEnvVar(variable, value=value) for variable, value in values.items()),
        ],
        datasets=[BeakerDataMount.new(path, weka=bucket) for bucket, path in beaker.weka.items()],
        # NCCL and vLLM's workers communicate through shared memory, and a container has little of
        # that by default.
        resources=BeakerTaskResources(gpu_count=gpus or None, shared_memory="16GiB"),
        **(as_one_job if config.resources.nodes > 1 else {}),
    )


def _submit(spec: "BeakerExperimentSpec", workspace: str | None) -> str:
    """Create the experiment, and return its URL."""
    from beaker import Beaker
    from beaker.exceptions import BeakerError
    from grpc import RpcError

    chosen = {"default_workspace": workspace} if workspace else {}
    try:
        with Beaker.from_env(check_for_upgrades=False, **chosen) as client:
            return client.workload.url(client.experiment.create(spec=spec))
    except (BeakerError, RpcError, OSError) as error:
        raise ClusterError(f"Beaker: {type(error).__name__}: {error}") from None

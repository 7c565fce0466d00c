"""The sections that say which processes and GPUs a run uses."""

import re
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from open_rl.config.section import OneOrMore, Section, Text, require_unique

# A user may not set these flags. Each either carries a secret, or could break the agreement between
# sampler and trainer, the server's privacy, or the plan for GPU memory.
_RESERVED_VLLM_FLAGS = """
    --api-key --config --dtype --generation-config --gpu-memory-utilization --hf-token --host
    --kv-cache-memory-bytes --load-format --logprobs-mode --max-model-len --max-num-seqs --model
    --override-generation-config --port --revision --uds --weight-transfer-config
    --worker-extension-cls
""".split()  # noqa: SIM905


class ActorConfig(Section):
    """The sampler's backend and its limits. An actor is one process that samples replies."""

    backend: Literal["vllm", "embedded"] | None = None
    kv_cache_gib: PositiveFloat | None = None
    max_requests: PositiveInt | None = None
    timeout: PositiveFloat = 1800.0
    hang_timeout: PositiveFloat = 300.0
    max_restarts: NonNegativeInt = 3
    vllm_args: list[str] = []
    urls: OneOrMore[Text] = []

    @field_validator("urls")
    @classmethod
    def _bare_addresses(cls, urls: list[str]) -> list[str]:
        if not all(re.fullmatch(r"https?://[^\s/@?#]+/?", url) for url in urls):
            raise ValueError("expected http://HOST:PORT and no more (the secret is OPEN_RL_SECRET)")
        urls = [url.rstrip("/") for url in urls]
        require_unique(urls, "name each server once")
        return urls

    @field_validator("vllm_args")
    @classmethod
    def _refuse_reserved(cls, args: list[str]) -> list[str]:
        for flag in (arg.partition("=")[0].replace("_", "-") for arg in args):
            # vLLM's parser accepts any unambiguous prefix of a flag.
            if len(flag) > 2 and any(known.startswith(flag) for known in _RESERVED_VLLM_FLAGS):
                raise ValueError(f"{flag} is open-rl's to set (secrets go in the environment)")
        return args


class ResourcesConfig(Section):
    """The nodes and GPUs of a run, and how they are divided among trainer ranks and actors."""

    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt | None = None
    ranks: PositiveInt | None = None
    actors: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1
    shard_degree: PositiveInt | None = None
    timeout: PositiveFloat = 1800.0

"""Loads a model's weights with transformers, which knows every format that they are stored in."""

from typing import Any

from transformers import AutoModelForCausalLM

from open_rl.errors import ModelError, listing
from open_rl.model.source import ModelSource


def load_hf_model(source: ModelSource, **options: Any) -> Any:
    """Return transformers' own model for a source. `options` go to `from_pretrained`.

    A missing or unexpected weight raises `ModelError`. transformers alone would only warn, and
    would initialise a missing weight at random.
    """
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source.repository,
            revision=source.revision,
            config=source.config,
            output_loading_info=True,
            trust_remote_code=False,
            **options,
        )
    # safetensors, torch, the Hub and the file system share no error type.
    except Exception as error:
        raise ModelError(f"model: the weights of {source.name} did not load: {error}") from None
    problems = [f"{name} is missing" for name in sorted(report["missing_keys"])]
    problems += [f"{name} is not in config.json" for name in sorted(report["unexpected_keys"])]
    if problems:
        raise ModelError(f"model: the weights of {source.name} do not fit it:{listing(problems)}")
    return model

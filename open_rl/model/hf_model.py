"""Loads a model's weights with transformers, which knows every way they are stored."""

from typing import Any

from transformers import AutoModelForCausalLM

from open_rl.errors import ModelError, listing
from open_rl.model.source import ModelSource


def load_hf_model(source: ModelSource, **options: Any) -> Any:
    """The model in transformers. It would fill a missing weight at random; this refuses."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source.repository,
            revision=source.revision,
            config=source.config,
            output_loading_info=True,
            trust_remote_code=False,
            **options,
        )
    except Exception as error:  # From safetensors, torch, the Hub or the file system.
        raise ModelError(f"model: the weights of {source.name} did not load: {error}") from None
    problems = [f"{name} is missing" for name in sorted(report["missing_keys"])]
    problems += [f"{name} is not in config.json" for name in sorted(report["unexpected_keys"])]
    if problems:
        raise ModelError(f"model: the weights of {source.name} do not fit it:{listing(problems)}")
    return model

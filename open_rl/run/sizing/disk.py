"""Estimates the disk space that a run's checkpoints and exports take."""

from open_rl.run.sizing.memory import moment_bytes, parameter_count, trained_count, width_of
from open_rl.run.spec import RunSpec

# These cover what the parameter counts leave out: norms, the tokenizer and the trainer's state.
_MARGIN, _METADATA_BYTES = 1.05, 2**19


def peak_model_bytes(spec: RunSpec) -> int:
    """Return the most disk space that the run's checkpoints and exports take at one time."""
    steps, config = spec.config.steps, spec.config.checkpoint
    best_every = spec.config.eval.every if config.best_metric else None
    # A run also saves at its end or at a stop, and prunes only once the new checkpoint is complete.
    checkpoints = 2 + sum(steps // n for n in (config.every, config.export_every, best_every) if n)
    if config.keep:
        best = config.keep_best if config.best_metric else 0
        checkpoints = min(checkpoints, config.keep + best + 1)
    exports = 1 + (steps // config.export_every if config.export_every else 0)
    checkpoint = width_of("float32") * trained_count(spec) + moment_bytes(spec) + _METADATA_BYTES
    export = width_of(config.export_dtype) * parameter_count(spec.model)
    return round(_MARGIN * (checkpoints * checkpoint + exports * export))

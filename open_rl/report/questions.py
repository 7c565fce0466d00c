"""Lists the charts of the HTML report and the wandb workspace, by the question they answer."""

import re


def pattern_of(metric: str) -> str:
    """Return a regular expression for a metric's name, in which `*` is a wildcard.

    A dataset's name may contain a slash. An eval set's name cannot, and its wildcard must not match
    one, or the metrics of the datasets within the set would match too.
    """
    return re.escape(metric).replace(r"eval/\*", "eval/[^/]+").replace(r"\*", ".+")


# Each question maps the titles of its charts to their metrics. In the name of a metric, `*` stands
# for the name of an eval set, a dataset or a reward.
QUESTIONS = {
    "Is it learning?": {
        "Training reward": ["reward/mean"],
        "Held-out reward": ["eval/*/reward"],
        "Held-out loss": ["eval/*/loss"],
        "KL to the teacher": ["loss/teacher_kl"],
        "Each reward": ["reward/*/mean"],
        "Reward by dataset": ["dataset/*/reward"],
        "Groups": ["groups/trained", "groups/dropped"],
        "Reply length, tokens": ["reply/length_mean", "reply/length_max"],
        "Turns and tool calls": ["episode/turns", "episode/tool_calls", "episode/tool_errors"],
        "Retired prompts": ["curriculum/retired"],
    },
    "Is it stable?": {
        "Loss": ["loss/total"],
        "Gradient norm": ["optim/grad_norm"],
        "Entropy": ["loss/entropy"],
        "KL to the starting model": ["loss/kl"],
        "Clipped tokens": ["loss/clip_fraction"],
        "Truncated replies": ["reply/truncated_fraction"],
        "Reward failures": ["reward/errors", "reward/timeouts"],
        "Skipped updates": ["optim/skipped"],
    },
    "Do trainer and sampler agree?": {
        "Mean logprob gap": ["parity/logprob_gap_mean"],
        "Largest logprob gap": ["parity/logprob_gap_max"],
        "Staleness, steps": ["staleness/mean", "staleness/max"],
        "Capped or masked tokens": ["loss/capped_fraction"],
    },
    "Where does the time go?": {
        "Step, seconds": ["time/step", "time/wait_for_rollouts", "time/train"],
        "New weights, seconds": ["time/weight_update", "time/sampler_paused"],
        "Other waits, seconds": ["time/eval", "checkpoint/save_duration_s"],
        "Trained tokens a second": ["tokens/trained_per_second"],
    },
}

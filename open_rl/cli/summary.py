"""Writes the summary of a plan that `open-rl check` prints."""

from collections import Counter
from collections.abc import Iterator

from open_rl.cluster.placement import place
from open_rl.data.rows import reference_answers
from open_rl.run.plan import Plan, task_length
from open_rl.run.sizing.memory import parameter_count, trained_count


def describe_plan(plan: Plan) -> Iterator[str]:
    """Yield lines on the model, the data, the resources, the first prompt and the rewards."""
    config, spell = plan.config, plan.model.chat.codec.spell
    what = f"{config.task_noun}s"
    yield f"model: {plan.model.name} ({plan.model.config.model_type})"
    for name, tasks in [("train", plan.train), *((f"eval/{n}", t) for n, t in plan.eval.items())]:
        lengths = list(map(task_length, tasks))
        yield f"{name}: {len(tasks):,} {what} of {min(lengths):,} to {max(lengths):,} tokens"
    if len(plan.source_sizes) > 1:
        sources = list(zip(config.data.train, plan.source_sizes, strict=True))
        total = sum(source.weight or size for source, size in sources)
        for source, size in sources:
            yield f"  {source.path}: {size:,}, {(source.weight or size) / total:.1%} of the draws"
    if len(datasets := Counter(task.dataset for task in plan.train)) > 1:
        yield f"datasets: {', '.join(f'{name} {n:,}' for name, n in datasets.most_common(20))}"
    if (gpus := config.resources.gpus_per_node) is not None:
        yield f"resources: {place(config.resources, config.sampler, gpus).describe()}"
    if config.lora:
        share = trained_count(plan) / parameter_count(plan.model)
        yield f"lora: {trained_count(plan):,} trained parameters, {share:.2%} of the model"
    if plan.teacher:
        yield f"teacher: {plan.teacher.name} ({plan.teacher.config.model_type})"
    first = plan.train[0]
    if len(first.prompt_ids):
        yield f"first prompt: {spell(first.prompt_ids.tolist())!r:.2000}"
    if first.demonstration:
        shown = first.demonstration.sequences[0]
        yield f"trained after it: {spell(shown.reply_ids[shown.trained].tolist())!r:.2000}"
        return
    if answers := reference_answers(first.columns):
        yield f"its answer: {' or '.join(map(repr, answers)):.200}"
    terms = [f"env {config.env.name}"] if config.env.name else []
    for reward in plan.rewards:
        count = sum(reward.applies_to(task.columns) for task in plan.train)
        rows = f" (on {count:,} prompts)" if count < len(plan.train) else ""
        terms.append(f"{reward.config.weight:g} x {reward.config.name}{rows}")
    yield f"reward: {' + '.join(terms) or 'none'}"

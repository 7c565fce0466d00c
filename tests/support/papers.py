"""Each objective as its paper writes it: in float64, for one sample, a token at a time."""

import math

import torch

import reference


def columns(model, episode, temperature):
    """The logprob of each trained token of all its sequences, and the entropy there."""
    pairs = []
    for sequence in episode.sequences:
        rows = reference.distributions(model, sequence, temperature)
        for t in reference.trained_tokens(sequence):
            pairs.append((rows[t, sequence.reply_ids[t]], -(rows[t].exp() * rows[t]).sum()))
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def constants(model, episode, temperature):
    with torch.no_grad():
        return [value.item() for value in columns(model, episode, temperature)[0]]


def surrogate(o, ratio, logprob, advantage):
    low, high = 1 - o.clip_low, 1 + o.clip_high
    if o.surrogate in ("clip", "gspo"):
        gain = min(ratio * advantage, ratio.clamp(low, high) * advantage)
        return max(gain, o.dual_clip * advantage) if o.dual_clip and advantage < 0 else gain
    if o.surrogate == "cispo":
        return min(max(ratio.item(), low), high) * advantage * logprob
    if o.surrogate == "sapo":
        tau = o.tau_positive if advantage > 0 else o.tau_negative
        return 4 / tau / (1 + torch.exp(-tau * (ratio - 1))) * advantage
    assert o.surrogate == "reinforce"
    return ratio * advantage


def correction(o, weight):
    cap = o.max_importance_weight or math.inf
    if o.correction == "truncate":
        return min(weight, cap)
    return weight if o.min_importance_weight <= weight <= cap else 0.0


def kl(estimator, odds, weight):
    """Schulman's estimators, of the starting model's probability over the policy's."""
    k1, k3 = -torch.log(odds), odds - 1 - torch.log(odds)
    return {"k1": weight * k1, "k2": k1**2 / 2, "k3": k3, "weighted_k3": weight * k3}[estimator]


def sample_terms(config, episode, advantage, model, old, start, teacher):
    o, temperature = config.objective, config.rollout.temperature
    ours, entropies = columns(model, episode, temperature)
    sampled = [float(s.logprobs[t]) for s in episode.sequences for t in reference.trained_tokens(s)]
    before = sampled if o.ratio_to == "sampler" else constants(old, episode, temperature)
    anchor = o.kl_coef and constants(start, episode, temperature)
    taught = config.teacher and constants(teacher, episode, temperature)
    terms = []
    for t, logprob in enumerate(ours):
        own = ratio = torch.exp(logprob - before[t])
        if o.surrogate == "gspo":
            ratio = torch.exp((sum(ours) - sum(before)) / len(ours))
            if o.ratio_to == "trainer":  # GSPO-token, the paper's form for weights that vary.
                ratio = ratio.item() * torch.exp(logprob - logprob.item())
        if o.correction_level == "sequence":
            factor = correction(o, math.exp(sum(before) - sum(sampled)))
        elif o.ratio_to == "trainer":
            factor = correction(o, math.exp(before[t] - sampled[t]))
        elif o.correction == "mask":
            factor = correction(o, own.item()) > 0
        else:
            factor = 1
            own, ratio = (r * (correction(o, r.item()) / r.item()) for r in (own, ratio))
        reward = config.teacher.coef * (taught[t] - logprob.item()) if taught else 0
        term = -factor * surrogate(o, ratio, logprob, advantage + reward)
        if o.kl_coef:
            odds = torch.exp(anchor[t] - logprob)
            term = term + o.kl_coef * kl(o.kl_estimator, odds, factor * own)
        terms.append(term - o.entropy_coef * entropies[t])
    return terms


def loss(model, episodes, advantages, config, *, old=None, start=None, teacher=None):
    samples = [
        sample_terms(config, episode, advantage, model, old or model, start, teacher)
        for episode, advantage in zip(episodes, advantages, strict=True)
    ]
    samples = [terms for terms in samples if terms]
    if config.objective.normaliser == "token":
        return sum(map(sum, samples)) / sum(map(len, samples))
    if config.objective.normaliser == "constant":
        return sum(map(sum, samples)) / (len(samples) * config.rollout.max_tokens)
    return sum(sum(terms) / len(terms) for terms in samples) / len(samples)

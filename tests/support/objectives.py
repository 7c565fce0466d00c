"""The objectives whose gradients are compared with the papers', on one rank and on several."""

from open_rl.config.objective import PRESETS

SAMPLER = {"ratio_to": "sampler"}
SEQUENCE = {"ratio_to": "trainer", "correction_level": "sequence"}
MASK = {"correction": "mask", "min_importance_weight": 0.6}
OBJECTIVES = {
    **{name: {"name": name} for name in PRESETS if name != "sft"},
    "dapo-to-sampler": SAMPLER,
    "uncapped-k3": {**SAMPLER, "kl_coef": 0.3, "max_importance_weight": None},
    "dual-clip-k1": {**SAMPLER, "dual_clip": 1.5, "kl_coef": 0.3, "kl_estimator": "k1"},
    "narrow-cispo-k2": {"surrogate": "cispo", "kl_coef": 0.3, "kl_estimator": "k2"},
    "gspo-to-sampler": {**SAMPLER, "surrogate": "gspo", "normaliser": "sample", "clip_high": 0.03},
    "entropy": {"name": "grpo", "entropy_coef": 0.5},
    "token-mask": {"name": "rloo", **SAMPLER, **MASK},
    "decoupled-weighted-k3": {"kl_coef": 0.3, "kl_estimator": "weighted_k3"},
    "decoupled-token-mask": MASK,
    "sequence-truncate": {"name": "sapo", **SEQUENCE},
    "sequence-mask": {**SEQUENCE, **MASK, "min_importance_weight": 0.05},
    "taught-dapo": {},
}


def sections(name, tiny_model, **objective):
    taught = name in ("distill", "taught-dapo")
    return {
        "objective": OBJECTIVES[name] | objective,
        "teacher": {"model": str(tiny_model("qwen3")), "coef": 0.7} if taught else None,
        "rollout": {"temperature": 0.8, "max_tokens": 40},
    }

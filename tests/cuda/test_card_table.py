"""The manual's table of what fits on which card says what the memory plan says."""

import null_gpu
import shapes
from open_rl.cluster.memory import GIB
from open_rl.errors import ConfigError
from open_rl.run.sizing.fit import size_for
from open_rl.run.sizing.memory import Gpu
from paths import ROOT

PAGE = ROOT / "docs" / "gpus.md"
CARDS = {"8 GB": "4060", "16 GB": "4080", "24 GB": "4090", "40 GB": "a100", "80 GB": "h100"}
MODELS = {
    "SmolLM2-135M": "smol135m",
    "Qwen3-0.6B": "qwen3-0.6b",
    "OLMo 2 1B": "olmo2-1b",
    "Qwen3-1.7B": "qwen3-1.7b",
    "Qwen3-4B": "qwen3-4b",
    "OLMo 3 7B": "olmo3-7b",
}


def what_fits(shape, card):
    total = null_gpu.CARDS[card].memory_bytes
    gpu = Gpu(total - null_gpu.CONTEXT_BYTES, total, 500 * GIB)
    for name, sections in {"Full": {}, "LoRA": {"lora": {}}}.items():
        try:
            trainer = size_for(shapes.plan(shape, **sections), None, gpu, 1).trainer
        except ConfigError:
            continue
        return name + ", offloaded" * trainer.offload_optimizer
    return "No"


def test_the_table_is_the_plans():
    rows = [["Model", *CARDS], ["---"] * (1 + len(CARDS))]
    rows += [[name, *(what_fits(s, card) for card in CARDS.values())] for name, s in MODELS.items()]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows).replace(" --- ", "---")
    print(table)
    assert table in PAGE.read_text()

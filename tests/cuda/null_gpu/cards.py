"""The cards that the null GPU can play. Their figures are approximate, and were not measured."""

from typing import NamedTuple

# Each process pays this much for its CUDA context on each GPU that it uses.
CONTEXT_BYTES = 500 * 2**20


class Card(NamedTuple):
    name: str
    # The compute capability, as in 86 for sm_86.
    capability: int
    # What CUDA reports as the total, which is less than the figure on the box.
    memory_mib: int
    # The most shared memory that one block of a kernel can ask for.
    shared_bytes: int
    multiprocessors: int

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * 2**20


CARDS = {
    "t4": Card("Tesla T4", 75, 14913, 65536, 40),
    "a100": Card("NVIDIA A100-SXM4-40GB", 80, 40339, 166912, 108),
    "3090": Card("NVIDIA GeForce RTX 3090", 86, 24135, 101376, 82),
    "4060": Card("NVIDIA GeForce RTX 4060", 89, 7805, 101376, 24),
    "4080": Card("NVIDIA GeForce RTX 4080", 89, 15945, 101376, 76),
    "4090": Card("NVIDIA GeForce RTX 4090", 89, 24092, 101376, 128),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 81079, 232448, 132),
    "5090": Card("NVIDIA GeForce RTX 5090", 120, 32109, 101376, 170),
}

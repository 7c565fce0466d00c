"""The fast paths of a micro-batch: that they are exact, compile once and never wait for the GPU."""

import json

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention

import tiny
from open_rl import Episode, GRPOTrainModule, ModelSource, pack_sequences
from open_rl.model import head, onednn
from open_rl.packing.batches import deal_packs
from open_rl.packing.packs import empty_pack
from open_rl.training import models
from open_rl.training import module as train_module
from open_rl.training.sizing import TrainerSizing

LENGTH = 640
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize("rows", [0, 1, 300])
def test_the_head_in_slices_equals_one_softmax(rows, scale, monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1)
    torch.manual_seed(0)
    hidden, weight = scale * torch.randn(rows, 64), torch.randn(700, 64) / 8
    labels, upstream = torch.randint(700, (rows,)), torch.randn(rows)
    labels[:4] = torch.tensor([699, 0, 127, 128])[:rows]  # The edges of slices.
    ours, exact = (
        [t.to(dtype, copy=True).requires_grad_() for t in (hidden, weight)]
        for dtype in (torch.float32, torch.float64)
    )
    logprobs, entropy = head._ChunkedLogprobs.apply(*ours, labels, 0.7, head._Kernels())
    expected = torch.distributions.Categorical(
        logits=exact[0] @ exact[1].T / 0.7, validate_args=False
    )
    for values in (logprobs, expected.log_prob(labels)):
        (values * upstream).sum().backward()
    torch.testing.assert_close(
        [logprobs, entropy, ours[0].grad, ours[1].grad / scale],
        [expected.log_prob(labels), expected.entropy(), exact[0].grad, exact[1].grad / scale],
        check_dtype=False,
        atol=2e-5 * scale,
        rtol=0,
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without it")
def test_onednn_layers_equal_torchs(monkeypatch):
    monkeypatch.setattr(onednn, "_USEFUL", True)
    torch.manual_seed(0)
    ours, exact = (
        torch.nn.Sequential(torch.nn.Linear(130, 257), torch.nn.Linear(257, 90, bias=False))
        for _ in range(2)
    )
    exact.double().load_state_dict(ours.state_dict())
    onednn.use_onednn(ours)
    inputs = torch.randn(1, 131, 260)[:, :, ::2]
    with torch.profiler.profile() as profile:
        (outputs := ours(inputs)).square().mean().backward()
    exact(inputs.double()).square().mean().backward()
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 6
    torch.testing.assert_close(outputs, exact(inputs.double()).float())
    torch.testing.assert_close(
        *({name: p.grad.float() for name, p in m.named_parameters()} for m in (ours, exact))
    )


@pytest.fixture
def compiled(tiny_model, tmp_path, monkeypatch):
    """Has more layers than the compiler allows variants, with two kinds of attention."""
    settings = json.loads((tiny_model("olmo3") / "config.json").read_text())
    deep = {"num_hidden_layers": 10, "layer_types": settings["layer_types"] * 5, "vocab_size": 700}
    monkeypatch.setitem(tiny.KINDS, "olmo3-deep", tiny.KINDS["olmo3"] | deep)
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 2**15)
    monkeypatch.setattr(head, "GPU_CHUNK_VOCAB", 256)
    folder = tiny.save_model("olmo3-deep", tmp_path)

    def build(device, lora=None, **objective):
        torch.compiler.reset()
        objective |= {"kl_coef": 0.1}
        config = tiny.config(folder, objective=objective, lora=lora, rollout={"temperature": 0.7})
        sizing = TrainerSizing(device, "bfloat16", True, 3, LENGTH)
        module = GRPOTrainModule(config, ModelSource.open(str(folder)), sizing)
        module.warm_up()
        assert all(parameter.grad is None for parameter in module.model.parameters())
        return module

    return build


def varied_packs():
    rng = np.random.default_rng(0)
    yield empty_pack(LENGTH)
    for replies in ([1], [2], [tiny.VOCAB], [300], [5, 190, 233, 7]):
        prompt = rng.integers(tiny.VOCAB, size=30)
        episodes = [Episode(prompt, rng.integers(tiny.VOCAB, size=n), [-4] * n) for n in replies]
        yield from pack_sequences(episodes, LENGTH, pad=True)


def run_pack(module, pack):
    """Without the pooling of metrics, which reads them from the device."""
    (batch,) = deal_packs([[pack]], np.ones(4), 1, pack)
    passes = module._runner(batch)
    return passes._run_pack(0, batch["minibatches"][0], np.ones(4), None)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "graphs"), [({}, 8), ({"lora": {}, "name": "gspo", "entropy_coef": 0.1}, 9)]
)
def test_no_pack_compiles_anything_after_the_warm_up(
    settings, graphs, device, compiled, monkeypatch
):
    # Without Inductor, FlexAttention has a backward pass on a CPU too.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager" if device == "cpu" else None):
        module = compiled(device, **settings)
        # Each kind of block with and without gradients, and the head's two kernels. The reference
        # model adds two more. Under adapters it adds two too, and the first block's input one.
        assert counters["stats"]["unique_graphs"] == graphs and not counters["graph_break"]
        for pack in varied_packs():
            run_pack(module, pack)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("name", ["dapo", "cispo", "gspo", "sapo"])
def test_a_micro_batch_reads_no_value_from_the_device(name, tiny_model, monkeypatch):
    """Tensors on the meta device have none, so reading one, or shaping by one, would raise."""
    monkeypatch.setattr(models, "load_hf_weights", lambda *_: None)
    monkeypatch.setattr(train_module, "Optimizer", lambda *_: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    folder = tiny_model("olmo3")
    module = GRPOTrainModule(
        tiny.config(folder, objective=name), ModelSource.open(str(folder)), TrainerSizing("meta")
    )
    *_, pack = varied_packs()
    assert dict(run_pack(module, pack))["total"].is_meta
    assert all(parameter.grad.is_meta for parameter in module.model.parameters())


@pytest.mark.gpu
def test_a_micro_batch_never_waits_for_the_gpu_and_a_second_start_compiles_nothing(compiled):
    module = compiled("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for pack in varied_packs():
            run_pack(module, pack)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    counters.clear()
    compiled("cuda")
    assert counters["inductor"]["fxgraph_cache_hit"] > 0
    assert counters["inductor"]["fxgraph_cache_miss"] == 0

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import WORKLOADS
from open_rl import Episode, pack_sequences, rank_batches
from open_rl.packing.batches import cost_of
from open_rl.packing.packs import document_boundaries


@st.composite
def episodes(draw):
    """From three token ids, so that prefixes, repeats and would-be EOS or pad ids abound."""
    tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8)
    reply = draw(tokens)
    masks = st.lists(st.integers(0, 1), min_size=len(reply), max_size=len(reply))
    return Episode(draw(tokens), reply, -np.arange(1, len(reply) + 1), draw(st.none() | masks))


def episode(prompt, reply, mask=None):
    return Episode(prompt, reply, np.zeros(len(reply)), mask)


def context(pack, query):
    return [k for k in range(query + 1) if query < pack.subtree_ends[k]]


@given(st.lists(episodes(), max_size=12), st.integers(16, 60), st.booleans(), st.integers(1, 4))
def test_each_trained_token_appears_once_and_sees_exactly_its_own_history(
    batch, length, pad, ranks
):
    found = []
    for pack in pack_sequences(batch, length, pad=pad, multiple=ranks):
        assert len(pack.input_ids) == length if pad else len(pack.input_ids) <= length
        for target in pack.targets:
            seen = context(pack, target)
            assert pack.position_ids[seen].tolist() == list(range(len(seen)))
            assert pack.parents[target] == seen[-2]
            assert set(pack.attention_masks[seen]) == {pack.attention_masks[target]} != {0}
            owner = pack.response_masks[target] - 1
            found.append((owner, pack.input_ids[seen].tolist(), pack.signals["logprobs"][target]))
        for padding in np.flatnonzero(pack.attention_masks == 0):
            assert context(pack, padding) == [padding]
    expected = [
        (i, [*e.prompt_ids, *e.sequences[0].reply_ids[: t + 1]], e.sequences[0].logprobs[t])
        for i, e in enumerate(batch)
        for t in range(len(e.sequences[0].reply_ids))
        if e.sequences[0].tool_mask is None or e.sequences[0].tool_mask[t]
    ]
    assert sorted(found) == sorted(expected)


def test_masks_hold_ids_and_a_prompt_is_laid_out_once():
    batch = [episode([5, 6], [1, 1]), episode([5, 6], [2, 2, 2]), episode([7], [3])]
    (pack,) = pack_sequences(batch, 11, pad=True)
    assert pack.input_ids.tolist() == [5, 6, 1, 1, 2, 2, 2, 7, 3, 0, 0]
    assert pack.attention_masks.tolist() == [1, 1, 1, 1, 1, 1, 1, 2, 2, 0, 0]
    assert pack.response_masks.tolist() == [0, 0, 1, 1, 2, 2, 2, 0, 3, 0, 0]
    assert pack.attention_masks.dtype == pack.response_masks.dtype == np.int64
    assert document_boundaries(pack.attention_masks).tolist() == [0, 7, 9]
    assert pack.token_counts(3).tolist() == [2, 3, 1]  # 6 tokens, though the ids add up to 11.


def test_a_fork_shares_the_history_that_an_earlier_turn_trains():
    first, second = episode([1, 2], [3, 4]), episode([1, 2, 3, 4, 5], [6])
    (pack,) = pack_sequences([second, first], 16)
    assert pack.input_ids.tolist() == [1, 2, 3, 4, 5, 6]
    assert pack.response_masks.tolist() == [0, 0, 2, 2, 0, 1]


def test_no_tool_mask_is_the_same_as_all_ones():
    (plain,) = pack_sequences([episode([1], [2, 3])], 8)
    (ones,) = pack_sequences([episode([1], [2, 3], [1, 1])], 8)
    np.testing.assert_equal(vars(plain), vars(ones))


def test_long_tailed_replies_fill_their_packs():
    rng = np.random.default_rng(0)
    prompts = rng.integers(1000, size=(16, 200))
    lengths = rng.geometric(1 / 1000, size=(16, 16)).clip(max=4096)
    batch = [
        episode(p, rng.integers(1000, size=n))
        for p, ns in zip(prompts, lengths, strict=True)
        for n in ns
    ]
    needed = prompts.size + lengths.sum()
    assert len(pack_sequences(batch, 16384)) <= np.ceil(1.05 * needed / 16384)


@pytest.mark.parametrize("workload", ["reasoning", "long-prompt", "agent"])
@pytest.mark.parametrize("system_tokens", [0, 50])
def test_padding_and_repeated_prompts_take_little_of_a_gpus_packs(workload, system_tokens):
    load, rng, needed, used = WORKLOADS[workload], np.random.default_rng(1), 0, 0
    for _ in range(10):
        batch = load.episodes(rng, 150_000)
        for sample in batch:
            sample.prompt_ids[:system_tokens] = 5
        lengths = [len(pack.input_ids) for pack in pack_sequences(batch, 16384, pad=True)]
        assert all(length % 128 == 0 and 256 <= length <= 16384 for length in lengths)
        needed += system_tokens + load.prompts_per_step * (load.prompt_tokens - system_tokens)
        needed, used = (
            needed + sum(len(sample.sequences[0].reply_ids) for sample in batch),
            used + sum(lengths),
        )
    assert 0.95 * used < needed <= used


@pytest.mark.parametrize("packs", [1, 5])
def test_four_ranks_get_as_many_packs_and_each_token_once(packs):
    batch = [episode([i], [1, 2, 3]) for i in range(packs)]
    ranks = rank_batches(batch, [1.0] * packs, 4, ranks=4)
    assert {len(rank["packs"]) for rank in ranks} == {(packs + 3) // 4}
    counts = sum(pack.token_counts(packs) for rank in ranks for pack in rank["packs"])
    assert counts.tolist() == ranks[3]["token_counts"].tolist() == [3] * packs


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(ValueError, match="5 tokens exceeds packs of 4"):
        pack_sequences([episode([1, 2], [3, 4, 5])], 4)
    with pytest.raises(ValueError, match="1 tool_mask for 2 reply tokens"):
        episode([1], [2, 3], [1])
    with pytest.raises(ValueError, match="needs a prompt"):
        episode([], [2])


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("seed", range(3))
def test_ranks_finish_a_step_at_about_the_same_time(ranks, seed):
    """Each round of packs lasts as long as its dearest."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(6, 0.7, 128).astype(int).clip(1, 3000)
    batch = [episode([i // 16] * 200, [9] * length) for i, length in enumerate(lengths)]
    batches = rank_batches(batch, np.ones(128), 16384, ranks=ranks)
    costs = np.array([[cost_of(pack) for pack in batch["packs"]] for batch in batches])
    assert costs.max(axis=0).sum() < 1.08 * costs.sum() / ranks
    assert batches[0]["token_counts"].tolist() == lengths.tolist()

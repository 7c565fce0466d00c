"""A model's tokenizer is the one in its tokenizer.json, keeps text, and fits the embeddings."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tiny
from open_rl import ModelSource
from open_rl.chat.transcript import Transcript
from open_rl.config import ChatConfig
from open_rl.config.file import load_config
from open_rl.errors import DataError, ModelError
from open_rl.model.export import save_description
from open_rl.run.plan import make_plan
from open_rl.types import Conversation

TEXT = "the quick fox has  42 cubs\n\n1. a b"
SPACES = pre_tokenizers.Metaspace(prepend_scheme="first")
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


def with_tokenizer(model, folder, pre_tokenizer, decoder, normalizer=None, named=None):
    """Copy `model` with a tokenizer that is trained on TEXT, under the class that is `named`."""
    core = Tokenizer(models.BPE())
    core.normalizer, core.pre_tokenizer, core.decoder = normalizer, pre_tokenizer, decoder
    special = ["<bos>", "<eos>", "<end>"]
    core.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=40, special_tokens=special))
    tiny.edited_copy(model, folder)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)
    if named:
        settings = {"tokenizer_class": named, "eos_token": "<eos>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("kind", "named", "pre_tokenizer", "decoder"),
    [
        ("llama", "LlamaTokenizerFast", BYTES, decoders.ByteLevel()),
        ("qwen3", "LlamaTokenizer", BYTES, decoders.ByteLevel()),
        ("llama", "GPT2Tokenizer", SPACES, decoders.Metaspace()),
        ("smollm3", "Qwen2Tokenizer", BYTES, decoders.ByteLevel()),
    ],
)
def test_the_file_outranks_the_class_in_a_run_and_its_export(
    kind, named, pre_tokenizer, decoder, tiny_model, tmp_path
):
    folder = with_tokenizer(tiny_model(kind), tmp_path / "in", pre_tokenizer, decoder, named=named)
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert AutoTokenizer.from_pretrained(folder).encode(TEXT) != expected
    source = ModelSource.open(str(folder))
    assert source.chat.codec.encode([TEXT])[0].tolist() == expected
    assert source.chat.decode(expected) == TEXT
    save_description(source, tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (exported.encode(TEXT), exported.decode(expected)) == (expected, TEXT)
    assert (len(exported), exported.eos_token) == (40, "<eos>")


@pytest.mark.parametrize(
    ("pre_tokenizer", "decoder"),
    [
        (BYTES, None),
        (BYTES, decoders.Metaspace()),
        (SPACES, decoders.Fuse()),
        (pre_tokenizers.Whitespace(), decoders.Fuse()),
    ],
)
def test_a_tokenizer_that_garbles_text_is_refused(pre_tokenizer, decoder, tiny_model, tmp_path):
    folder = with_tokenizer(tiny_model(), tmp_path / "model", pre_tokenizer, decoder)
    with pytest.raises(ModelError, match=r"does not keep text: 'the quick fox.* comes back as"):
        ModelSource.open(str(folder))


def test_normalising_and_a_prefix_space_are_no_loss(tiny_model, tmp_path):
    steps = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    parts = (pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel(), steps)
    chat = ModelSource.open(str(with_tokenizer(tiny_model(), tmp_path / "model", *parts))).chat
    assert chat.decode(chat.codec.encode(["The Fox"])[0]) == " the fox"


@pytest.mark.slow
def test_smollm2_splits_digits_off_as_its_file_says():
    source = ModelSource.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = Tokenizer.from_file(str(source.folder / "tokenizer.json")).encode(TEXT).ids
    assert source.chat.codec.encode([TEXT])[0].tolist() == expected
    assert source.chat.decode(expected) == TEXT


@pytest.fixture
def oversized(tiny_model, tmp_path):
    """A model whose tokenizer was given two tokens, and whose embeddings were not resized."""
    folder = tiny.edited_copy(tiny_model(), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["#extra#"])
    tokenizer.add_special_tokens({"pad_token": "#pad#"})
    tokenizer.save_pretrained(folder)
    return folder


def test_spare_tokens_do_no_harm_and_a_tool_spells_them_as_text(oversized, tiny_model, tmp_path):
    plan = make_plan(load_config(tiny.write_run(tmp_path, oversized, teacher=str(tiny_model()))))
    transcript = Transcript(plan.model.chat, Conversation([{"role": "user", "content": "a"}]))
    transcript.add_turn(plan.train[0].prompt_ids[3:5])
    transcript.add_messages([{"role": "tool", "content": "#extra# #pad#"}])
    ids = transcript.context()
    assert ids.max() < tiny.VOCAB and "#extra# #pad#" in plan.model.chat.decode(ids)


@pytest.mark.parametrize("supervised", [False, True])
def test_a_row_with_a_token_past_the_embeddings_is_named(supervised, oversized, tmp_path):
    rows = [{"prompt": "say a", "completion": "a"}, {"prompt": "say #extra#", "completion": "a"}]
    overrides = [f"data.train={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}", "data.eval=null"]
    file = tiny.write_run(tmp_path, oversized)
    if supervised:
        file.write_text(json.dumps({"model": str(oversized), "objective": "sft"}))
    with pytest.raises(DataError, match=r"rows.jsonl\D+2: .*'#extra#' \(id 48\).* no embedding"):
        make_plan(load_config(file, overrides))


def test_a_needed_token_past_the_embeddings_is_refused(oversized, tiny_model, tmp_path):
    smaller = tiny.edited_copy(tiny_model(), tmp_path / "smaller", vocab_size=40)
    with pytest.raises(ModelError, match=r"embeddings for 40 tokens .* id 40, ':'"):
        ModelSource.open(str(smaller))
    for mark in ("#pad#", "{{ pad_token }}"):
        (template := tmp_path / "template.jinja").write_text(mark + tiny.TEMPLATE)
        with pytest.raises(ModelError, match=r"embeddings for 48 tokens .* id 49, '#pad#'"):
            ModelSource.open(str(oversized), ChatConfig(template=str(template)))

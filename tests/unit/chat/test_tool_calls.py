"""Tool calls are read back as real chat templates write them, whatever their arguments hold."""

import random

import pytest

from open_rl.chat.template import Chat
from open_rl.chat.tool_calls import MAX_MALFORMED, Call, find_parser
from open_rl.types import Conversation
from tiny import TOOLS, bytewise_tokenizer

QWEN, LLAMA, OLMO, R1 = "qwen2_5", "llama3_1", "olmo3_instruct", "deepseek_r1_distill"
QUESTION = {"role": "user", "content": "q"}
NAMES = ["find", "web-search", "fs.read", "class", "3d_plot", "mcp__git/log", "ns:größe"]
KEYS = ["q", "from", "in", "max-results", "a.b", "first name", "2nd", "name", "true", "$top"]
FRAGMENTS = [
    *"\"'\\\n\t(){}[],;=#`é😀\u2028\0 a",
    *['"""', "'''", "```", "```json", "\\n", "\\u12", "true", "f(x=1)", '{"name": "g"}'],
    *["<tool_call>", "</tool_call>", "<function_calls>", "</function_calls>", "<|python_tag|>"],
    *[f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁end", "sep")],
]


@pytest.fixture(scope="module")
def chats(real_tokenizers):
    files = {n: real_tokenizers / "templates" / f"{n}.jinja" for n in (QWEN, LLAMA, OLMO, R1)}
    return {name: Chat(bytewise_tokenizer(file.read_text())) for name, file in files.items()}


def parse(chat, reply):
    return find_parser(chat, Conversation([QUESTION], TOOLS))(reply)


def random_value(rng, depth=0):
    kind = rng.randrange(4 if depth < 2 else 2)
    if kind == 0:
        return "".join(rng.choices(FRAGMENTS, k=rng.randrange(6)))
    if kind == 1:
        return rng.choice([True, False, None, 0, -7, 2.5, 1e-9, 10**30, "</tool_call>"])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if kind == 2 else {rng.choice(FRAGMENTS): item for item in items}


def written(chat, calls):
    """The turn as transformers renders it, without the header and the end that any turn has."""

    def render(message):
        messages = chat.template_format(Conversation([QUESTION])).translate([QUESTION, message])
        return chat.tokenizer.apply_chat_template(messages, tokenize=False)

    made = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    header, end = render({"role": "assistant", "content": "ANSWER"}).split("ANSWER")
    turn = render({"role": "assistant", "content": "", "tool_calls": made})
    return turn.removeprefix(header).removesuffix(end)


@pytest.mark.parametrize("name", [QWEN, LLAMA, OLMO, R1])
def test_random_calls_survive_their_template(name, chats):
    rng, chat = random.Random(0), chats[name]
    parser = find_parser(chat, Conversation([QUESTION], TOOLS))
    most = 2 if name == R1 else 3  # Its template ends the turn after a second call.
    for _ in range(200):
        calls = [
            Call(tool, {key: random_value(rng) for key in rng.sample(KEYS, rng.randrange(4))})
            for tool in rng.choices(NAMES, k=rng.randint(1, most))
        ]
        if name == LLAMA:  # Its template writes one call a turn, but the model joins several.
            reply = rng.choice([";", "; ", ";\n", "\n"]).join(written(chat, [c]) for c in calls)
        else:
            reply = written(chat, calls)
        assert parser(reply) == ("", calls)


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ('web-search(q="x")', [Call("web-search", {"q": "x"})]),
        ('route(from="A")', [Call("route", {"from": "A"})]),
        ("f(a='it\\'s )', b=(1, -2),)", [Call("f", {"a": "it's )", "b": [1, -2]})]),
        ("f(a={'k': [true, None, 'null']})", [Call("f", {"a": {"k": [True, None, "null"]}})]),
        ('f(a="""x "y"\n)""", b=r"\\d")', [Call("f", {"a": 'x "y"\n)', "b": "\\d"})]),
        ("f(a='x\ny', b=\"x\ny\")", [Call("f", {"a": "x\ny", "b": "x\ny"})]),
        ('f(a="\\ud83d\\ude00\\/")', [Call("f", {"a": "😀/"})]),
        ("\n  f(\n a = 1  # it's one\n); g()  # done\n", [Call("f", {"a": 1}), Call("g")]),
    ],
)
def test_calls_that_olmo_writes_as_python(source, calls, chats):
    assert parse(chats[OLMO], f"So <function_calls>{source}</function_calls>") == ("So", calls)


@pytest.mark.parametrize(
    "source", ["", "f", "f(1)", "f(a=)", "f(a=b)", "f(a=1 b=2)", "f(a={1})", 'f(a="x)', "f(a=1))"]
)
def test_a_malformed_call_costs_no_later_call(source, chats):
    reply = f'<function_calls>{source}</function_calls><function_calls>g(a="x")</function_calls>'
    said, (bad, good) = parse(chats[OLMO], reply)
    assert (said, good) == ("", Call("g", {"a": "x"})) and "malformed" in bad.problem


def test_an_argument_is_never_run(chats, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for value in (code, f'f"{{{code}}}"'):
        _, (call,) = parse(chats[OLMO], f"<function_calls>f(a={value})</function_calls>")
        assert "literal" in call.problem and not (tmp_path / "ran").exists()


def test_llama_may_put_its_keys_in_any_order_and_end_with_a_semicolon(chats):
    reply = (
        '<|python_tag|>{"parameters": {"q": ";"}, "name": "f"}; {"name": "g", "parameters": {}};'
    )
    assert parse(chats[LLAMA], reply) == ("", [Call("f", {"q": ";"}), Call("g")])


def test_a_reply_is_read_no_further_than_a_limit_on_malformed_calls(chats):
    _, calls = parse(chats[QWEN], '<tool_call>{"a</tool_call>' * 50_000)
    assert len(calls) == MAX_MALFORMED and all(call.problem for call in calls)

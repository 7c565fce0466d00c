"""`open-rl mask` shows which tokens of each conversation supervised training would train on."""

import json
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from rich.text import Text

from open_rl.chat.template import Chat
from open_rl.cli.data_file import data_source
from open_rl.config import ChatConfig, DataConfig
from open_rl.config.file import parse_option, validate
from open_rl.data.screening import SourceRows
from open_rl.data.tasks import TaskReader
from open_rl.errors import refuse_bad_rows
from open_rl.model.source import open_chat
from open_rl.system.terminal import console, printable
from open_rl.types import Episode, TokenSequence


def run(args: Namespace) -> None:
    pairs = (option.partition("=") for option in args.option)
    options = {key: parse_option(value) for key, _, value in pairs}
    config = validate(ChatConfig, {"template": args.template, "options": options}, "the arguments")
    source, chat = data_source(args), open_chat(args.model, config)
    rows = SourceRows(source.path)
    rows.add(TaskReader(chat, DataConfig(), supervised=True).read(source, "train"))
    # Nothing is printed if any row is bad, so that line n of the JSON is always row n.
    refuse_bad_rows(list(map(str, rows.bad)))
    for task in rows.tasks:
        assert task.demonstration
        if args.json:
            print(json.dumps(_record(chat, task.demonstration)))
        else:
            _show(chat, task.origin, task.demonstration)


def _loss_mask(sequence: TokenSequence) -> np.ndarray:
    """Return an array of shape [prompt + reply tokens] that is 1 on trained tokens, and else 0."""
    return np.pad(sequence.trained, (len(sequence.prompt_ids), 0)).astype(int)


def _runs(chat: Chat, sequence: TokenSequence) -> Iterator[tuple[str, bool]]:
    """Yield the text of each stretch of trained or untrained tokens, and whether it is trained."""
    ids, mask = sequence.token_ids.tolist(), _loss_mask(sequence)
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(mask)) + 1, len(ids)]):
        yield chat.codec.spell(ids[start:stop]), bool(mask[start])


def _record(chat: Chat, episode: Episode) -> dict[str, Any]:
    sequences = [
        {"token_ids": sequence.token_ids.tolist(), "loss_mask": _loss_mask(sequence).tolist()}
        for sequence in episode.sequences
    ]
    texts = [text for s in episode.sequences for text, trained in _runs(chat, s) if trained]
    return {"sequences": sequences, "trained_text": texts}


def _show(chat: Chat, origin: str, episode: Episode) -> None:
    """Print an episode with its trained text in green, or in [[brackets]] if there is no colour."""
    coloured = console.color_system is not None and not console.no_color
    for number, sequence in enumerate(episode.sequences, 1):
        fork = f", sequence {number} of {len(episode.sequences)}" if episode.sequences[1:] else ""
        counts = f"{sequence.trained.sum():,} of {len(sequence.token_ids):,} tokens trained"
        shown = Text.assemble((printable(f"{origin}{fork}: {counts}\n"), "bold"))
        for text, trained in _runs(chat, sequence):
            if trained:  # A newline has no background to colour, so it is also spelled out.
                text = printable(text.replace("\n", "\\n\n"))
                shown.append(text if coloured else f"[[{text}]]", "black on green")
            else:
                shown.append(printable(text), "dim")
        console.print(shown, end="\n\n")

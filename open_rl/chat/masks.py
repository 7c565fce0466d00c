"""Tokenises a conversation for supervised training, so that each assistant turn is trained once."""

import numpy as np

from open_rl.chat.template import Chat
from open_rl.errors import DataError
from open_rl.types import Conversation, Episode

# The text of one sequence, as segments that alternate between context and an assistant turn to
# train on. The first segment is context.
Segments = list[str]


def split_into_segments(chat: Chat, conversation: Conversation) -> list[Segments]:
    """Return the segments of each sequence that is needed to train on the conversation.

    Every turn follows the context that it would have at inference. A new sequence begins wherever
    that context does not extend the text so far, as when the template drops earlier reasoning.
    """
    sequences: list[Segments] = []
    written = ""
    for index, message in enumerate(conversation.messages):
        if message["role"] != "assistant" or not message.get("train", True):
            continue
        if not index:
            raise DataError("the first message is the assistant's, so nothing predicts it")
        so_far = conversation.with_messages(conversation.messages[: index + 1])
        context, turn = chat.last_turn(so_far)
        if sequences and context.startswith(written):
            sequences[-1] += [context[len(written) :], turn]
        else:
            sequences.append([context, turn])
        written = context + turn
    if not sequences:
        raise DataError("there is no assistant message to train on")
    return sequences


def encode_demonstration(chat: Chat, sequences: list[Segments]) -> Episode:
    """Return an episode with these sequences, in which only the assistant turns are trained.

    Each segment is tokenised separately. At inference too, no token spans the boundary between a
    context and the turn that follows it.
    """
    episodes = []
    for sequence in sequences:
        texts = list(map(chat.codec.require_embedded, sequence))
        prompt, *segments = chat.codec.encode_segments(texts)
        reply, lengths = np.concatenate(segments), list(map(len, segments))
        trained = np.repeat(np.arange(len(segments)) % 2 == 0, lengths)
        episodes.append(Episode(prompt, reply, np.zeros(len(reply)), trained))
    episodes[0].sequences += [fork.sequences[0] for fork in episodes[1:]]
    return episodes[0]

"""The prompts of a run with an agent, which list each row's tools."""

from collections.abc import Sequence

from framework.agents.offer import Offer, tools_kwargs_of
from framework.data.chat.render import TOOLS_IN_MESSAGES, Chat
from framework.data.prompts import Prompt, encode_prompts
from framework.data.readers.tally import Tally
from framework.data.rows import Row
from framework.errors import InputError


def encode_agent_prompts(offer: Offer, chat: Chat, rows: Sequence[Row], tally: Tally, max_tokens: int) -> list[Prompt]:
    """Tokenise each row's prompt with its tools. A prompt that a program or an environment writes has no ids yet."""
    rows = [offer.with_tools(row) for row in rows]
    are_known = [not offer.has_program and (row.has_question or not offer.environments) for row in rows]
    known = [row for row, is_known in zip(rows, are_known, strict=True) if is_known]
    encoded = encode_prompts(chat, known, tally, max_tokens)
    tally.changed.pop(TOOLS_IN_MESSAGES, None)  # that is no fault of a row, and the run names its call format
    for prompt in (prompt for prompt in encoded if not offer.is_single_turn(prompt.row)):
        tools_kwargs_of(prompt.row)
        if prompt.messages is None or prompt.messages[-1]["role"] == "assistant":
            raise InputError(
                f"{prompt.row.place}: an agent's prompt has to be text or messages that leave the next turn to the "
                "model. This one begins that turn, or is already in the chat template's form."
            )
    prompts = iter(encoded)
    return [
        next(prompts) if is_known else Prompt(row, [], "", []) for row, is_known in zip(rows, are_known, strict=True)
    ]

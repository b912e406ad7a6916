"""The bridge between an episode's messages and its token ids. Sampled ids are parsed, but never encoded again."""

import hashlib
import logging
from functools import cached_property
from itertools import groupby, islice, takewhile
from typing import Literal, NamedTuple

from framework.agents.calls import TurnParser
from framework.agents.formats import FORMATS, tokenizers_format
from framework.agents.rendering import PROBE, Renderer, Tools, map_all_texts
from framework.data.chat.render import Chat
from framework.data.chat.template import REASONING_TAG, USER, WORD
from framework.data.messages import Message, Messages
from framework.data.rows import Row
from framework.errors import InputError
from framework.sampling import Completion
from framework.settings.groups.agent import CallFormat

log = logging.getLogger("windlass")

_OMISSION = "\n[...]\n"
LONGEST_TOKEN = 256  # in characters
_LONGEST_PREFILL = 4096  # how many of a prompt's last tokens are searched for open reasoning

_PARAMETERS = {"key": {"type": "string", "description": "A key."}, "n": {"type": "integer", "description": "A count."}}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": ["key"]}
_PROBE_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Look.", "parameters": _SCHEMA}}]
_PROBE_FUNCTION = {"name": "look_up", "arguments": {"key": "a b", "n": 2}}


class Reply(NamedTuple):
    message: Message
    malformed: list[str]  # for each call that could not be parsed, an explanation for the model


class AgentChat:
    def __init__(self, chat: Chat, call_format: CallFormat = "auto") -> None:
        self._chat, self._tokenizer, self._specials = chat, chat.tokenizer, chat.specials
        self._renderer, self._wanted = Renderer(chat), call_format
        added = self._tokenizer.get_added_vocab()
        self._controls = {index: text for text, index in added.items() if self._specials.control.fullmatch(text)}
        self._readers = self._parsers_that_read_the_template() if chat.has_template else []
        chosen = FORMATS.get(call_format) or (self._readers[0].format if self._readers else FORMATS["hermes"])
        self._parser, self.call_format = TurnParser(chosen), chosen.name
        ends = {end for known in (chosen, *(reader.format for reader in self._readers)) for end in known.ends}
        self.end_ids = frozenset(added[end] for end in ends if end in added)  # the sampler has to stop at these too

    def require_turns(self, *, with_tools: bool) -> None:
        """Refuse a chat template that cannot continue a turn, or whose tool calls cannot be parsed."""
        if not self._chat.has_template:
            raise InputError(
                "An agent needs a chat template, and the model has none. Give one with model.chat_template=FILE.jinja."
            )
        if with_tools:
            self._require_format()
            if self.call_format not in (reader.format.name for reader in self._readers):
                log.warning("agent.call_format is %s, but the chat template writes calls otherwise.", self._wanted)
        tools, history = _PROBE_TOOLS if with_tools else None, [USER]
        rounds = [
            [{"role": "assistant", "content": f"answer {n}"}, USER | {"content": f"question {n}"}] for n in (1, 2)
        ]
        try:
            for said, added in rounds + ([_probe_round(1), _probe_round(2)] if with_tools else []):
                after = self._renderer.after_turn(PROBE, [*history, said], [added], tools)
                history += [said, added]
                if not self._renderer.prompt(PROBE, history, tools).endswith(after):
                    raise InputError("what it writes between two turns depends on the earlier ones.")
        except InputError as error:
            raise InputError(
                f"An agent's turns cannot be continued with this chat template: "
                f"{str(error).removeprefix(f'{PROBE.place}: ')} Give another with model.chat_template=FILE.jinja."
            ) from None

    def prompt_ids(self, row: Row, messages: Messages, tools: Tools) -> list[int]:
        """Render a whole conversation and the generation prompt. No system prompt is added."""
        if tools:
            self._require_format()
        return self._encode(self._renderer.prompt(row, messages, tools))

    def reply(self, prompt_ids: list[int], completion: Completion, tools: Tools) -> Reply:
        """Parse a sampled turn, whatever it holds. The text of a malformed call stays in the content."""
        tools = None if completion.finish_reason == "length" else tools
        message, malformed = self._read(self._parser, prompt_ids, completion, tools)
        if tools and self.call_format not in FORMATS and len(self._readers) > 1 and "tool_calls" not in message:
            # A tokenizer's response template may take a malformed call for content, and cannot say what is wrong.
            second = self._read(self._readers[1], prompt_ids, completion, tools)
            message, malformed = second if second.malformed or "tool_calls" in second.message else (message, malformed)
        for number, call in enumerate(message.get("tool_calls", ())):
            # Mistral's templates insist on nine letters or digits.
            call["id"] = hashlib.sha256(
                b"%d %d " % (len(prompt_ids), number) + completion.tokens.tobytes()
            ).hexdigest()[:9]
        return Reply(message, malformed)

    def between(self, row: Row, history: Messages, completion: Completion, added: Messages, tools: Tools) -> list[int]:
        """Return the untrained ids after a turn: what closes it, the added messages and the generation prompt."""
        after = self._renderer.after_turn(row, history, added, tools)
        last_token = self.text(completion.tokens[-1:].tolist(), special_tokens=True)
        written, rest = self._renderer.past_end(after, last_token)
        return self._encode_after(written.lstrip(), rest)

    def written(self, row: Row, history: Messages, message: Message, tools: Tools) -> list[int]:
        """Return the ids that a model would sample to say this message, with its end token."""
        asked, text = self._renderer.turn(row, history, message, tools)
        return self._encode_after(asked, _with_reasoning_closed(self._parser, asked, text))

    def shortened(self, text: str, max_tokens: int, keeps: Literal["ends", "start", "end"]) -> str:
        """Shorten a result to at most this many tokens, including a mark where text was left out if that fits."""
        if len(text) > 2 * (most := max_tokens * LONGEST_TOKEN):
            text = text[:most] + text[-most:]
        text = self._renderer.as_text(text)
        ((_, spans),) = self._specials.encode([text], with_spans=True)
        if len(spans) <= max_tokens:
            return self._specials.revealed(text)
        mark = _OMISSION if 2 * len(self._encode(_OMISSION)) <= max_tokens else ""
        text, kept = self._specials.revealed(text), max_tokens - len(self._encode(mark))
        while kept > 0:  # the pieces may take more tokens once they are joined
            first = {"start": kept, "ends": (kept + 1) // 2, "end": 0}[keeps]
            short = text[: spans[first][0] if first else 0] + mark
            short += text[spans[first - kept - 1][1] :] if first < kept else ""
            if (excess := len(self._encode(self._renderer.as_text(short))) - max_tokens) <= 0:
                return short
            kept -= excess
        return mark

    def text(self, ids: list[int], *, special_tokens: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)

    def _require_format(self) -> None:
        names = [reader.format.name for reader in self._readers if reader.format.name in FORMATS]
        if self._wanted == "auto" and not self._readers:
            raise InputError(
                f"agent.call_format: the chat template writes tool calls in none of the formats {', '.join(FORMATS)}, "
                "and the tokenizer has no response_template that reads them. Give another template with "
                "model.chat_template=FILE.jinja, or name the format that your prompt teaches the model."
            )
        if self._wanted not in ("auto", *names) and names and self._chat.template.writes_tools:
            raise InputError(
                f"agent.call_format is {self._wanted}, which cannot read the calls that the chat template teaches the "
                f"model. Set it to {names[0]} or auto."
            )

    def _parsers_that_read_the_template(self) -> list[TurnParser]:
        """Write a call with the chat template, and return the parsers that read it back, the tokenizer's own first."""
        try:
            asked, text = self._renderer.turn(PROBE, [USER], _probe_round(1)[0], _PROBE_TOOLS)
        except InputError:
            return []
        parsers = [TurnParser(known) for known in FORMATS.values()]
        if own := tokenizers_format(self._tokenizer):
            try:
                parsers.insert(0, TurnParser(own))
            except ValueError as error:
                log.warning("The tokenizer's response_template is not used. %s", error)

        def reads(parser: TurnParser) -> bool:
            ids = self._encode_after(asked, _with_reasoning_closed(parser, asked, text))
            message, _ = self._read(parser, self._encode(asked), Completion(ids, [], "eos"), _PROBE_TOOLS)
            return [call["function"] for call in message.get("tool_calls", ())] == [_PROBE_FUNCTION]

        return list(filter(reads, parsers))

    def _read(self, parser: TurnParser, prompt_ids: list[int], completion: Completion, tools: Tools) -> Reply:
        ids = completion.ids
        if completion.finish_reason == "eos" and not (parser.format.reads_end and ids[-1] in self._specials.ids):
            ids = ids[:-1]
        parsed = parser.parse(parser.open_reasoning(self._turn_so_far(prompt_ids)) + self._as_sampled(ids), tools)
        said = self._specials.special.sub("", parsed.content).strip()
        content = "\n".join(filter(None, [said, *(text for text, _ in parsed.malformed)]))
        message: Message = {"role": "assistant", "content": content}
        if reasoning := self._specials.special.sub("", parsed.reasoning).strip():
            message["reasoning_content"] = reasoning
        if parsed.functions:
            message["tool_calls"] = [{"type": "function", "function": function} for function in parsed.functions]
        return Reply(map_all_texts(message, self._specials.revealed), [reason for _, reason in parsed.malformed])

    def _turn_so_far(self, prompt_ids: list[int]) -> str:
        """Return the end of a prompt, from where the model's turn began."""

        def is_inside(token: int) -> bool:
            return token not in self._specials.ids or bool(REASONING_TAG.search(self._controls.get(token, "")))

        ids = list(takewhile(is_inside, islice(reversed(prompt_ids), _LONGEST_PREFILL)))
        text = self._as_sampled(ids[::-1])
        return text.rpartition(self._header)[2] if self._header else text

    @cached_property
    def _header(self) -> str:
        """Return the text that starts the model's turn, for a template that has no special token for that."""
        asked = self._chat.render(PROBE, [USER | {"content": WORD}], True).partition(WORD)[2]
        return "" if self._specials.special.search(asked) else asked.removesuffix("\n").removesuffix("<think>").strip()

    def _as_sampled(self, ids: list[int]) -> str:
        """Decode ids, and disguise the control tokens that are only spelled out, so that they delimit nothing."""
        pieces, before = [], list[int]()
        for is_control, group in groupby(ids, self._controls.__contains__):
            run = list(group)
            if is_control:
                pieces += [self._controls[token] for token in run]
            else:  # SentencePiece drops a leading space unless a token precedes it
                text = self.text(before + run, special_tokens=True).removeprefix(pieces[-1] if before else "")
                pieces.append(self._specials.kept_as_text(text, is_result=True))
            before = run[-1:]
        return "".join(pieces)

    def _encode(self, text: str) -> list[int]:
        return self._specials.encode([text], with_spans=False)[0][0]

    def _encode_after(self, before: str, text: str) -> list[int]:
        """Encode a text that continues another, so that SentencePiece puts no space before it."""
        for context in filter(None, (before, "a", "0", "\n", self._tokenizer.eos_token)):
            start, ids = self._encode(context), self._encode(context + text)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self._encode(text)


def _with_reasoning_closed(parser: TurnParser, asked: str, text: str) -> str:
    """Close the reasoning that a generation prompt opens, if the template leaves it out of a finished turn."""
    closing = parser.format.reasoning.get("close")
    closing = closing if isinstance(closing, str) else "</think>"
    return closing + text if parser.open_reasoning(asked + text) and parser.open_reasoning(asked) else text


def _probe_round(number: int) -> Messages:
    call = {"id": f"{number:09}", "type": "function", "function": _PROBE_FUNCTION}
    result = {"role": "tool", "name": "look_up", "tool_call_id": call["id"], "content": f"result {number}"}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]

"""A program's calls to the model, and finding the earlier call that a request extends."""

import hashlib
import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from framework.agents.endpoint import Delivery
from framework.data.messages import Message, Messages, map_leaves, reasoning_of
from framework.sampling import Completion


@dataclass(eq=False, kw_only=True)
class Call:
    """One sampled turn. It holds only what it adds to its parent, so an episode's memory is linear in its tokens."""

    delivery: Delivery
    parent: "Call | None"  # the call whose prompt and reply this one's prompt starts with
    added: Messages
    added_ids: list[int]
    completion: Completion
    reply: Message  # as the program got it
    tool_calls: int  # malformed ones included
    malformed_calls: int
    is_extended: bool = False

    def lineage(self) -> list["Call"]:
        """Return the calls from the one that was rendered afresh down to this one."""
        calls = [self]
        while parent := calls[-1].parent:
            calls.append(parent)
        return calls[::-1]

    def messages(self) -> Messages:
        return [message for call in self.lineage() for message in (*call.added, call.reply)]

    def prompt_ids(self) -> list[int]:
        return [*self.parent.ids(), *self.added_ids] if self.parent else self.added_ids

    def ids(self) -> list[int]:
        return list(chain.from_iterable(call.added_ids + call.completion.ids for call in self.lineage()))


@dataclass
class _Node:
    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)  # those whose reply is the message that leads here

    def child(self, key: Hashable) -> "_Node":
        return self.children.setdefault(key, _Node())


class CallTree:
    """A trie of conversations, with the tools as the first edge and a message as each further one.

    Messages are compared by what they say, since clients do not send a reply back as they got it.
    """

    def __init__(self) -> None:
        self._root, self._calls = _Node(), list[Call]()
        self._issued_ids: set[str] = set()
        self._replies: set[Hashable] = set()

    def seen(self) -> list[Call]:
        """Return the calls whose replies reached the program, in the order in which they ended."""
        return [call for call in self._calls if not call.delivery.is_lost]

    def find(self, messages: Messages, tools: list[Message] | None) -> tuple[Call | None, Messages]:
        """Return the longest call that these messages extend, if any, and the messages that follow its reply."""
        found, size = None, 0
        for index, node in enumerate(self._path(messages, tools)):
            if calls := [call for call in node.calls if not call.delivery.is_lost]:
                # Equal replies may differ in their ids. Prefer one with this reasoning, and then one not yet extended.
                reasoning = reasoning_of(messages[index]).strip()
                ranks = [(reasoning_of(call.reply).strip() == reasoning != "", not call.is_extended) for call in calls]
                found, size = calls[max(reversed(range(len(calls))), key=ranks.__getitem__)], index + 1
        return found, messages[size:]

    def add(self, call: Call, messages: Messages, tools: list[Message] | None) -> None:
        """Record the call that answered these messages, and give its tool calls ids that are unique in the episode."""
        for tool_call in call.reply.get("tool_calls", ()):
            while tool_call["id"] in self._issued_ids:
                renamed = f"{tool_call['id']},{len(self._issued_ids)}"
                tool_call["id"] = hashlib.sha256(renamed.encode()).hexdigest()[:9]  # Mistral's templates require 9
            self._issued_ids.add(tool_call["id"])
        *_, node = self._path(messages, tools)
        # The reply is also filed without its calls' ids, for clients that replace them with their own.
        for key in {(_said(call.reply), self._ids(call.reply)), (_said(call.reply), ())}:
            node.child(key).calls.append(call)
        self._replies.add(_said(call.reply))
        self._calls.append(call)

    def is_reply(self, message: Message) -> bool:
        """Return whether the model wrote this message, as opposed to the program."""
        return _said(message) in self._replies

    def _path(self, messages: Messages, tools: list[Message] | None) -> Iterator[_Node]:
        node = self._root.child(_canonical(tools))
        for message in messages:
            yield (node := node.child((_said(message), self._ids(message))))

    def _ids(self, message: Message) -> tuple[str, ...]:
        """Return the ids of a message's calls or of the call that it answers, unless the client has made any up."""
        ids = [call.get("id", "") for call in message.get("tool_calls", ())] or [message.get("tool_call_id", "")]
        return tuple(ids) if self._issued_ids.issuperset(ids) else ()


def _said(message: Message) -> Hashable:
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return "assistant", message["content"].strip(), *((call["name"], _canonical(call["arguments"])) for call in calls)


def _canonical(value: Any) -> str:
    """Return JSON that does not depend on the order of keys, or on whether a whole number is written as 1.0."""
    whole = map_leaves(value, lambda leaf: int(leaf) if isinstance(leaf, float) and leaf.is_integer() else leaf)
    return json.dumps(whole, sort_keys=True)

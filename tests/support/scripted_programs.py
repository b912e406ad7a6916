"""Playing an agent program in this process, through a real endpoint, against a model whose turns are scripted."""

import asyncio
import functools
import inspect

import openai
from templates import TEMPLATES, tokenizer_for, user

from framework.agents.chat import AgentChat
from framework.agents.interface import Ending, ProgramRaised
from framework.agents.program import play_program
from framework.data.chat.render import Chat
from framework.data.prompts import Prompt
from framework.data.rows import Row
from framework.sampling import Completion, SamplingParams
from framework.settings.groups.agent import AgentSettings

ROW = Row("row 1", "", columns={"question": "Why?"})


def agent_settings(**changes):
    return AgentSettings(sandbox={}, **changes)


@functools.cache
def chat_of(family="qwen3"):
    return AgentChat(Chat(tokenizer_for(TEMPLATES[family].read_text()), {}, None))


class Script:
    """A `generate` whose turns are given as messages, as texts, or as async functions that return one of those."""

    params, group_seed = SamplingParams(max_new_tokens=300), 0

    def __init__(self, *turns, family="qwen3"):
        self.chat, self._turns = chat_of(family), list(turns)
        self.prompts, self.budgets, self.sampled = [], [], []

    async def __call__(self, prompt_ids, *, max_new_tokens=None, stop=(), continues_text=False):
        self.prompts.append(list(prompt_ids))
        self.budgets.append(max_new_tokens)
        turn = self._turns.pop(0)
        turn = await turn() if callable(turn) else turn
        if isinstance(turn, str):
            ids = self.chat._tokenizer.encode(f"{turn}<|im_end|>")
        else:
            ids = self.chat.written(ROW, [user("Why?")], turn, None)
        ids, reason = (ids, "eos") if len(ids) <= max_new_tokens else (ids[:max_new_tokens], "length")
        for size in range(len(ids) if stop else 0):
            if any(one in self.text(ids[:size]) for one in stop):
                ids, reason = ids[:size], "stop"
                break
        self.sampled.append(ids)
        return Completion(ids, [-1.0] * len(ids), reason, self.chat.text(ids, special_tokens=False))

    def text(self, ids):
        return self.chat.text(ids, special_tokens=True)


class LocalLease:
    """Gives a plain program an OpenAI client and a thread, and an async one an async client and a thread's loop."""

    def __init__(self, program):
        self._program = program

    async def run_program(self, *, row, base_url, api_key, model):
        assert row == {"question": "Why?"}

        async def run_async():
            async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
                return await self._program(client)

        def run():
            if inspect.iscoroutinefunction(self._program):
                return asyncio.run(run_async())
            with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
                return self._program(client)

        try:
            score = await asyncio.to_thread(run)
        except (openai.OpenAIError, ZeroDivisionError) as error:  # any other error is the test's
            raise ProgramRaised(str(error)) from error
        return score if isinstance(score, Ending) else Ending(score=score)


def attempt(endpoint, program, script, *, max_sequence_tokens=5000, is_only_reward=True, **settings):
    return play_program(
        Prompt(ROW, None, "", []),
        script,
        chat=script.chat,
        lease=LocalLease(program),
        endpoint=endpoint,
        settings=agent_settings(**settings),
        max_sequence_tokens=max_sequence_tokens,
        is_only_reward=is_only_reward,
    )


def play(endpoint, program, script, **options):
    return asyncio.run(attempt(endpoint, program, script, **options))


def ask(client, messages="Why?", **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return client.chat.completions.create(model="any", messages=messages, **options)


def trained(episode):
    """Return the trained ids of each sequence."""
    return [sequence.ids_T[sequence.trained_T].tolist() for sequence in episode.sequences]

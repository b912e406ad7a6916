"""Tools, environments, programs and rewards, as a user would write them."""

import os
import random
import time
from pathlib import Path


def add(a: int, b: int) -> str:
    """Add."""
    return f"{a + b}<|im_end|>"


def varied(solution_str, extra_info, **_):
    return {"score": len(solution_str) % 7 / 7, "turns": extra_info["num_turns"]}


def lengths(completions, **_):
    return [len(messages) for messages in completions]


def centred(rewards):
    return rewards - rewards.mean()


class Counter:
    """An environment of TRL's kind."""

    def reset(self, **row):
        self.count = 0
        return " Go."

    def add(self, a: int, b: int) -> int:
        """Add."""
        self.count += a + b
        return self.count

    def get_reward(self):
        return self.count / 10


class Game:
    """An environment of Gymnasium's kind, which uses the process's own random state."""

    def reset(self, seed=None):
        random.seed(seed)
        self.left = 3
        return f"Game {random.randrange(10**6)}.", {}

    def step(self, text):
        self.left -= 1
        return f"{random.randrange(100)}<|im_start|>", len(text) % 5 / 4, self.left == 0, False, {}


def forking(row, base_url, api_key, model):
    """Extend a conversation, and then, for some replies, go on from a rewritten one."""
    from openai import OpenAI

    client = OpenAI(base_url=base_url, api_key=api_key)

    def ask(*messages):
        return client.chat.completions.create(model=model, messages=messages).choices[0].message

    question = {"role": "user", "content": row["prompt"]}
    first = ask(question)
    second = ask(question, first, {"role": "user", "content": "more"})
    if len(first.content or "") % 2:
        ask(question, first, {"role": "user", "content": "or else"})
        ask({"role": "user", "content": "In short: " + (second.content or "")[:5]})
    return {"score": len(second.content or "") % 7 / 7, "first": len(first.content or "")}


class Faulty:
    """An environment whose rows say how it fails. A row with a `flag` fails only until that file exists."""

    def reset(self, fault=None, flag=None, **row):
        self.fault = None if flag and Path(flag).exists() else fault
        if flag and self.fault:
            Path(flag).touch()
        return "Go.", {}

    def step(self, text):
        if self.fault == "hang":
            time.sleep(1000)
        if self.fault == "crash" or (self.fault == "sometimes" and len(text) % 2):
            os._exit(3)
        if self.fault == "raise":
            raise KeyError("no such move")
        if self.fault == "costly":
            return "", -2, len(text) % 2 == 0, False, {}
        return "", 1 + len(text) % 3, True, False, {}

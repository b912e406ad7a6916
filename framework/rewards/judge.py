"""The reward `judge`, which asks a model behind an OpenAI-compatible URL to grade a response by a rubric."""

import asyncio
import json
import os
import random
import re
import time
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, FiniteFloat

from framework.errors import brief
from framework.masking import MASK
from framework.rewards.options import Options
from framework.rewards.verdicts import Case, JudgeError
from framework.settings.types import Count, NonNegative, Seconds, Text

_RETRIED_STATUSES = (408, 429)  # all from 500 on are retried too


class JudgeOptions(Options):
    url: Text
    model: Text
    rubric: Text | None = None
    rubric_file: Text | None = None
    scale: tuple[FiniteFloat, FiniteFloat] = (0, 10)
    auth_env: Text | None = None  # a name with "key" in it would be masked in the run's stored settings
    max_tokens: Count | None = 1024
    temperature: NonNegative | None = 0.0
    extra_body: dict[str, Any] = Field(default_factory=dict)
    timeout_s: Seconds = 120.0  # for each request
    retries: Annotated[int, Field(strict=True, ge=0, le=20)] = 6
    retry_pause_s: Seconds = 1.0
    max_pause_s: Seconds = 120.0

    def checked(self) -> "JudgeOptions":
        url = urlsplit(self.url)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("url has to be like http://HOST:PORT/v1 or https://HOST/v1.")
        if "@" in url.netloc:
            raise ValueError("url has a user or a password. Put the key into a variable, and name that in auth_env.")
        if self.scale[0] >= self.scale[1]:
            raise ValueError("scale has to be the worst score and then a higher best one, such as [0,10].")
        if taken := self.extra_body.keys() & {"model", "messages", "stream"}:
            raise ValueError(f"extra_body cannot set {min(taken)}.")
        if self.auth_env and not re.fullmatch(r"[!-~]+", self.key):
            is_name = re.fullmatch(r"[A-Z][A-Z\d]*(_[A-Z\d]+)*", self.auth_env)  # it might be the key itself
            raise ValueError(
                f"the environment variable {self.auth_env if is_name else 'that auth_env names'} is not set, or holds "
                "no usable key. auth_env takes the variable's name, not the key."
            )
        path = url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        return self.model_copy(update={"url": url._replace(path=path).geturl(), "rubric": self._rubric()})

    def _rubric(self) -> str:
        if (self.rubric is None) == (self.rubric_file is None):
            raise ValueError("give either rubric, a text, or rubric_file in its kwargs.")
        if self.rubric and (os.path.isfile(self.rubric) or re.fullmatch(r"\S+\.(txt|md)", self.rubric)):
            raise ValueError("rubric is the name of a file. Give it as rubric_file.")
        try:
            text = self.rubric or Path(str(self.rubric_file)).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"rubric_file={self.rubric_file} cannot be read as UTF-8 text. {brief(error)}") from None
        if not text.strip() or "\0" in text:
            raise ValueError("the rubric is empty, or is not UTF-8 text.")
        return text.strip()

    @property
    def key(self) -> str:
        return os.environ.get(self.auth_env, "").strip() if self.auth_env else ""

    def own_time_s(self, answer: Any, columns: Mapping[str, Any]) -> float:
        return (self.retries + 1) * self.timeout_s + self.retries * self.max_pause_s

    def without_key(self, text: str) -> str:
        for spelling in (self.key, self.key.replace("/", r"\/")) if self.key else ():
            text = text.replace(spelling, MASK)
        return text


async def judge(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], options: dict[str, Any]
) -> dict[str, float]:
    """Score from 0 to 1 by where the judge's verdict lies on the scale."""
    own, messages = JudgeOptions(**options), extra_info.get("messages")
    case = Case.of(extra_info.get("prompt"), solution_str if messages is None else messages, ground_truth)
    body = {"model": own.model, "messages": case.request(str(own.rubric), own.scale)}
    body |= own.model_dump(include={"max_tokens", "temperature"}, exclude_none=True) | own.extra_body
    verdict, (worst, best) = case.verdict(_content(await _post(body, own), own), own.scale), own.scale
    return {"score": (verdict - worst) / (best - worst), "verdict": verdict}


async def _post(body: dict[str, Any], options: JudgeOptions) -> str:
    """Return the text of the server's successful reply, after as many tries as the options allow."""
    import aiohttp  # the driver imports this module in every run

    headers = {"Authorization": f"Bearer {options.key}"} if options.key else {}
    url = urlsplit(options.url)
    is_direct = url.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.netloc)
    proxy = None if is_direct else urllib.request.getproxies().get(url.scheme)  # trust_env would also read ~/.netrc
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(options.timeout_s)) as session:
        for attempt in range(options.retries + 1):
            pause_s = min(options.retry_pause_s * 2**attempt * random.uniform(1, 1.5), options.max_pause_s)
            try:
                async with session.post(options.url, json=body, proxy=proxy, allow_redirects=False) as reply:
                    text = (await reply.read()).decode(errors="replace")
            except TimeoutError:
                fault = f"did not answer within its timeout_s={options.timeout_s:g}."
            except aiohttp.ClientError as error:
                fault = f"could not be reached. {type(error).__name__}: {options.without_key(str(error))[:300]}"
            else:
                if reply.status == 200:
                    return text
                fault = _refusal(reply.status, options.without_key(text), options)
                if reply.status < 500 and reply.status not in _RETRIED_STATUSES:
                    break
                if (asked_s := _retry_after_s(reply.headers.get("Retry-After", ""))) > options.max_pause_s:
                    fault += f" It asks for a pause of {asked_s:.0f} s, and max_pause_s is {options.max_pause_s:g}."
                    break
                pause_s = max(pause_s, asked_s)
            if attempt < options.retries:
                await asyncio.sleep(pause_s)
    tries = f" That was the last of {attempt + 1} tries." if attempt else ""
    raise JudgeError(f"The judge at {url.netloc}{url.path} {fault}{tries}")


def _refusal(status: int, text: str, options: JudgeOptions) -> str:
    if status in (401, 403):  # the body may quote a part of the key
        advice = "Check the key in the variable that auth_env names." if options.key else "Name its key in auth_env."
    elif 300 <= status < 400:
        advice = "Redirects are not followed, so that the key goes nowhere else. Set url to the final address."
    else:
        advice = f"It said {text[:300]!r}." + " Check url, which usually ends in /v1, and model." * (status == 404)
    return f"answered with status {status}. {advice}"


def _retry_after_s(header: str) -> float:
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def _content(reply: str, options: JudgeOptions) -> str:
    try:
        choice = json.loads(reply)["choices"][0]
        content = choice["message"].get("content") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise JudgeError(f"The judge's reply is no chat completion: {options.without_key(reply)[:300]!r}") from None
    if choice.get("finish_reason") == "length":
        raise JudgeError("The judge's reply was cut off before its verdict was complete. Raise its max_tokens.")
    return options.without_key(content)

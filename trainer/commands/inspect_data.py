"""`inspect`: what the model will see of the data."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np

from framework.agents.agent import Agent, AgentPlay, open_agent
from framework.agents.scripted import scripted_episode
from framework.data.cache.store import Store
from framework.data.chat.render import Chat
from framework.data.corpus import PackedRows
from framework.data.examples import Example
from framework.data.mixing import Joined, apportioned, mix_of
from framework.data.prompts import Prompt
from framework.models.sources import quiet_transformers
from framework.settings.schema import Settings
from trainer.monitor.display import Display
from trainer.startup.inputs import agent_play, read_policy
from trainer.startup.splits import DataReader, Readers

_EXAMPLES = 3
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_SHOWN_CHARACTERS = 600  # per stretch of trained or untrained text

Report = dict[str, Any]


def inspect_data(settings: Settings, as_json: bool) -> None:
    quiet_transformers()
    with redirect_stdout(sys.stderr if as_json else sys.stdout), Display().open() as display:
        with open_agent(settings) as agent:
            report = _report(settings, agent)
        if not as_json:
            _show(report, display)
    if as_json:
        print(json.dumps(report, indent=2, default=str))


def _report(settings: Settings, agent: Agent | None) -> Report:
    data = DataReader(settings, trains=True)
    policy, chat, end_ids = read_policy(settings, weights=False)
    readers = Readers(chat, end_ids, policy, [], agent.offer if agent else None)
    play = agent and agent_play(agent, settings, readers, trains=False)
    train, val = data.encode(readers)
    lengths = np.concatenate([_lengths(rows) for rows in train.entries])
    lengths -= settings.algorithm.objective == "reward_model"  # a reward model's sequence ends in a placeholder token
    rows = sorted({round(index * (len(train) - 1) / (_EXAMPLES - 1)) for index in range(_EXAMPLES)})
    shown = [entry[0] for entry in train.entries] if settings.data.weights else [train[row] for row in rows]
    return {
        "rows": len(train),
        "validation_rows": len(val),
        "max_rows": settings.data.max_rows,
        "max_val_rows": settings.data.max_val_rows,
        "mix": _mix(settings, train),
        "commits": data.commits,
        "model_commit": policy.revision,
        "files": {key: {"names": files.names} | asdict(files.tally) for key, files in data.files.items()},
        "tokens": {name: int(np.percentile(lengths, at, method="nearest")) for name, at in _PERCENTILES.items()},
        "examples": [_example(row, settings, chat.tokenizer) for row in shown],
    } | ({"episode": _episode(play, chat, shown)} if play else {})


def _episode(play: AgentPlay, chat: Chat, prompts: list[Prompt]) -> Report:
    """Play a scripted episode of one of these rows, if possible of one that uses the agent."""
    prompt = next((prompt for prompt in prompts if not play.agent.offer.is_single_turn(prompt.row)), prompts[0])
    episode, tools = scripted_episode(play, chat, prompt)
    sequences = [
        _sequence(
            "fork" if number else "scripted episode",
            [*one.prompt_ids, *one.ids_T.tolist()],
            [False] * len(one.prompt_ids) + one.trained_T.tolist(),
            chat.tokenizer,
        )
        for number, one in enumerate(episode.sequences)
    ]
    talk = episode.conversation
    return {
        "row": prompt.row.place,
        "tools": tools,
        "call_format": play.chat.call_format if tools else None,
        "sequences": sequences,
        "messages": talk.messages if talk else [],
        "end": talk.end if talk else "answered",
        "rewards": dict(episode.rewards),
        "error": episode.failure and episode.failure.message,
    }


def _mix(settings: Settings, train: Joined) -> list[Report]:
    """Return each entry of a weighted mix, with its number of rows and how many it gives to the first epoch."""
    counts = apportioned(settings.data.weights, len(train)).tolist() if settings.data.weights else []
    return [
        entry | {"rows": len(rows), "rows_per_epoch": count}
        for entry, rows, count in zip(mix_of(settings.data), train.entries, counts, strict=False)
    ]


def _lengths(rows: Sequence[Any]) -> np.ndarray:
    """Return the length of each sequence that the model reads."""
    if isinstance(rows, PackedRows):
        return np.diff(rows.sequence_ends)
    if isinstance(rows, Store):
        rejected = rows.columns["rejected_tokens"]
        return np.concatenate([rows.columns["tokens"], rejected[rejected > 0]])
    return np.array([len(example.prompt_ids) + len(example.responses[0]) for row in rows for example in row])


def _example(row: Prompt | list[Example], settings: Settings, tokenizer: Any) -> Report:
    if isinstance(row, Prompt):
        sequence = _sequence("prompt", row.ids, [False] * len(row.ids), tokenizer)
        return {"row": row.row.place, "sequences": [sequence], "answer": row.row.answer}
    return {"row": row[0].place, "sequences": [s for example in row for s in _sequences(example, settings, tokenizer)]}


def _sequences(example: Example, settings: Settings, tokenizer: Any) -> Iterator[Report]:
    objective = settings.algorithm.objective
    names = {"pretrain": ["document"], "sft": ["conversation"]}.get(objective, ["chosen", "rejected"])
    for name, response, mask in zip(names, example.responses, example.trained, strict=True):
        ids, trained = [*example.prompt_ids.tolist(), *response.tolist()], [False] * len(example.prompt_ids)
        trained += mask.tolist()
        if objective == "reward_model":  # show the token at which the score is read, not the placeholder after it
            ids, trained = ids[:-1], trained[1:]
        yield _sequence(name, ids, trained, tokenizer)


def _sequence(name: str, ids: list[int], trained: list[bool], tokenizer: Any) -> Report:
    stretches, done, shown = [], 0, 0
    for is_trained, run in groupby(trained):
        done += len(list(run))
        # Decode from the start, since a stretch that is decoded alone might lose a space.
        text = tokenizer.decode(ids[:done], clean_up_tokenization_spaces=False)
        stretches.append({"text": text[shown:], "trained": is_trained})
        shown = len(text)
    return {"name": name, "stretches": stretches, "ids": ids, "trained": trained}


def _show(report: Report, display: Display) -> None:
    for key, files in report["files"].items():
        names = files["names"]
        display.line(f"{key}: {', '.join(names[:5])}{f' and {len(names) - 5} more' if len(names) > 5 else ''}", "bold")
        display.line(f"  {sum(count['rows'] for count in files['dropped'].values())} row(s) dropped")
    display.line(f"{report['rows']} training and {report['validation_rows']} validation rows.", "bold")
    for entry in report["mix"]:
        passes = f"{entry['rows_per_epoch'] / entry['rows']:.3g} pass(es) over its {entry['rows']} rows"
        display.line(f"  {entry['share']:.1%} from {entry['entry']}: {passes} in an epoch")
    if report["tokens"]["max"]:  # an environment or a program may write the prompts
        display.line("Tokens per sequence: " + ", ".join(f"{name} {size}" for name, size in report["tokens"].items()))
        for example in report["examples"]:
            _show_sequences(example, display, whole=False)
            if example.get("answer") is not None:
                display.line(f"answer: {_shortened(repr(example['answer']))}")
    if "episode" in report:
        _show_episode(report["episode"], display)


def _show_episode(episode: Report, display: Display) -> None:
    if episode["tools"]:
        display.line(f"\n{len(episode['tools'])} tool(s), called in the format {episode['call_format']}", "bold")
        for tool in episode["tools"]:
            display.line(json.dumps(tool["function"], ensure_ascii=False, default=str))
    _show_sequences(episode, display, whole=True)
    if episode["error"]:
        display.line(f"\nThe scripted episode failed. {episode['error']}", "yellow")
    else:
        rewards = "".join(f", {name} reward {value:g}" for name, value in episode["rewards"].items())
        display.line(f"end: {episode['end']}{rewards}")


def _show_sequences(example: Report, display: Display, *, whole: bool) -> None:
    for sequence in example["sequences"][:_EXAMPLES]:
        trained = sum(sequence["trained"])
        marks = f", {trained} ⟦trained⟧" if trained else ""
        display.line(f"\n{example['row']}, {sequence['name']}: {len(sequence['ids'])} tokens{marks}", "bold")
        display.parts([_styled(stretch, whole) for stretch in sequence["stretches"]])


def _styled(stretch: Report, whole: bool) -> tuple[str, str]:
    text = stretch["text"] if whole else _shortened(stretch["text"])
    return (f"⟦{text}⟧", "green") if stretch["trained"] else (text, "")


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"

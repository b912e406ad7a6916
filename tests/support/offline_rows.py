"""Rows for the offline recipes, and their token ids under the tiny tokenizer, worked out without Windlass."""

import plain
import tiny

TOKENS = tiny.tokenizer()
DOCUMENTS = ["a", "one that is longer than the window", "the cat sat.", "1+1", "last of all"]
CONVERSATIONS = [
    [("user", "hi"), ("assistant", "hello there")],
    [("system", "be brief"), ("user", "1+1?"), ("assistant", "2"), ("user", "and 2+2?"), ("assistant", "that is 4")],
    [("user", "a prompt longer than the window"), ("assistant", "ok")],
]
PAIRS = [("1+1?", "2", "it is 11"), ("a prompt longer than the window", "yes it is", "yes it was"), ("a", "bcd", "e")]
ROWS = {
    "pretrain": [{"text": text} for text in DOCUMENTS],
    "sft": [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in CONVERSATIONS],
    "dpo": [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS],
}
ROWS["reward_model"] = ROWS["dpo"]


def write(folder, recipe):
    return tiny.write_rows(folder / f"{recipe}.jsonl", ROWS[recipe])


def ids(text):
    return TOKENS.encode(text, add_special_tokens=False)


def labelled(turns):
    tokens, trained = [tiny.BOS], [False]
    for role, text in turns:
        header, body = ids(f"[{role}]"), [*ids(text), tiny.EOS]
        tokens, trained = tokens + header + body, trained + [False] * len(header) + [role == "assistant"] * len(body)
    return tokens, trained


def side(index):
    """Return (prompt ids, response ids) for each pair's chosen (1) or rejected (2) response."""
    return [(ids(f"<s>[user]{pair[0]}</s>[assistant]"), ids(f"{pair[index]}</s>")) for pair in PAIRS]


def scores(classifier, index):
    return plain.scores(classifier, [prompt + response for prompt, response in side(index)])


def loss(recipe, model, reference=None, beta=0.1, name="sigmoid", smoothing=0.0):
    """Return the loss over all the recipe's rows."""
    if recipe == "pretrain":
        documents = [ids(f"<s>{text}</s>") for text in DOCUMENTS]
        return plain.cross_entropy(model, [(tokens, [True] * len(tokens)) for tokens in documents])
    if recipe == "sft":
        return plain.cross_entropy(model, [labelled(turns) for turns in CONVERSATIONS])
    if recipe == "reward_model":
        return plain.preference_loss(scores(model, 1) - scores(model, 2), smoothing)
    return plain.dpo_loss(model, reference, side(1), side(2), beta, name, smoothing)

"""The slow, obvious computation that Windlass has to equal: padded, in one process, with eager attention.

It is written from the formulas and imports nothing of Windlass.
"""

import statistics

import torch


def _padded(pairs):
    width = max(len(prompt) + len(response) for prompt, response in pairs)
    rows = [prompt + response for prompt, response in pairs]
    return {
        "input_ids": torch.tensor([row + [0] * (width - len(row)) for row in rows]),
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows]),
        "use_cache": False,
    }


def _responses(per_position, pairs):
    return torch.cat([row[len(p) - 1 : len(p) + len(r) - 1] for row, (p, r) in zip(per_position, pairs, strict=True)])


def log_probs_and_entropy(model, pairs, temperature=1.0):
    """Return both for each response token of the (prompt ids, response ids) pairs, end to end."""
    distribution = torch.distributions.Categorical(
        logits=_responses(model(**_padded(pairs)).logits, pairs) / temperature
    )
    return distribution.log_prob(
        torch.tensor([token for _, response in pairs for token in response])
    ), distribution.entropy()


def log_probs(model, pairs, temperature=1.0):
    with torch.no_grad():
        return log_probs_and_entropy(model, pairs, temperature)[0]


class Critic(torch.nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.model = language_model.base_model
        self.head = torch.nn.Linear(language_model.config.hidden_size, 1)

    def forward(self, pairs):
        return _responses(self.head(self.model(**_padded(pairs)).last_hidden_state)[..., 0], pairs)


def grpo(scores, groups):
    """Return an advantage per sequence."""
    advantages = []
    for score, group in zip(scores, groups, strict=True):
        peers = [other for other, theirs in zip(scores, groups, strict=True) if theirs == group]
        advantages.append((score - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-6))
    return advantages


def gae(rewards, values, lengths, gamma, lam):
    """Compute whitened advantages, and returns, per token."""
    advantages = []
    for r, v in zip(rewards.split(lengths), values.split(lengths), strict=True):
        deltas = [r[t] + gamma * (v[t + 1] if t + 1 < len(v) else 0) - v[t] for t in range(len(v))]
        advantages += [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(v))]
    advantages = torch.stack(advantages)
    return (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt(), advantages + values


def policy_loss(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    return torch.where(advantages < 0, torch.min(loss, -3 * advantages), loss)


def k3(log_probs, ref_log_probs):
    return ((ref_log_probs - log_probs).exp() - (ref_log_probs - log_probs) - 1).clamp(max=10)


def value_loss(values, old_values, returns, clip):
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.max((values - returns) ** 2, (clipped - returns) ** 2) / 2


def aggregate(per_token, lengths, how):
    per_sequence = per_token.split(lengths)
    return {
        "token-mean": per_token.mean(),
        "token-sum": per_token.sum(),
        "seq-mean-token-mean": torch.stack([part.mean() for part in per_sequence]).mean(),
        "seq-mean-token-sum": torch.stack([part.sum() for part in per_sequence]).mean(),
    }[how]


def cross_entropy(model, sequences):
    """Return transformers' own loss, over (ids, trained) sequences."""
    inputs = _padded([(ids, []) for ids, _ in sequences])
    width = inputs["input_ids"].shape[1]
    trained = torch.tensor([mask + [False] * (width - len(mask)) for _, mask in sequences])
    return model(**inputs, labels=inputs["input_ids"].masked_fill(~trained, -100)).loss


def scores(classifier, texts):
    """Score each text in a pass of its own."""
    return torch.stack([classifier(torch.tensor([ids])).logits[0, 0] for ids in texts])


def preference_loss(margins, smoothing=0.0):
    return torch.nn.functional.binary_cross_entropy_with_logits(margins, torch.full_like(margins, 1 - smoothing))


def dpo_loss(policy, reference, chosen, rejected, beta, loss="sigmoid", smoothing=0.0):
    """`chosen` and `rejected` are lists of (prompt ids, response ids)."""

    def log_ratios(pairs):
        per_token = log_probs_and_entropy(policy, pairs)[0] - log_probs(reference, pairs)
        parts = per_token.split([len(response) for _, response in pairs])
        return torch.stack([part.mean() if loss == "ipo" else part.sum() for part in parts])

    margins = log_ratios(chosen) - log_ratios(rejected)
    return ((margins - 1 / (2 * beta)) ** 2).mean() if loss == "ipo" else preference_loss(beta * margins, smoothing)

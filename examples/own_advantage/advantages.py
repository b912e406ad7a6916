"""Two advantage estimators. `rewards`, `groups` and `lengths` have an entry per response, and the others per token."""


def above_value(rewards, lengths, values):
    """Return how far the response's reward is above the critic's estimate at each token, and the critic's targets."""
    returns = rewards.repeat_interleave(lengths)
    return returns - values, returns


def near_reference(rewards, groups, lengths, old_log_probs, ref_log_probs):
    """Return the reward less its group's mean, with a penalty on tokens that are likelier than under the reference."""
    centred = rewards.clone()
    for group in groups.unique():
        centred[groups == group] -= rewards[groups == group].mean()
    return centred.repeat_interleave(lengths) - 0.05 * (old_log_probs - ref_log_probs)

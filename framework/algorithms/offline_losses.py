"""The losses of the offline recipes. Suffix P marks pairs, each a chosen response followed by a rejected one."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid

from framework.algorithms.losses import Loss, PolicyOutput, ValueOutput
from framework.batch import Batch, given
from framework.settings.schema import AlgorithmSettings


def cross_entropy_loss(output: PolicyOutput, batch: Batch) -> Loss:
    total = -(given(batch.loss_weights_T) * output.log_probs_T).sum()
    return Loss(total, {"train/loss": total}, {})


class Pairs(NamedTuple):
    chosen_P: Tensor  # the score, or DPO's implicit reward
    rejected_P: Tensor
    loss_P: Tensor

    def wins(self) -> Tensor:
        """Return 1 for each pair whose chosen response ranks higher, 0 if it ranks lower, and 0.5 for a tie."""
        return ((self.chosen_P - self.rejected_P).detach().sign() + 1) / 2


def _logistic(margin_P: Tensor, smoothing: float) -> Tensor:
    """Return the logistic loss, where `smoothing` is the probability that a label is wrong (Mitchell 2023)."""
    return -(1 - smoothing) * logsigmoid(margin_P) - smoothing * logsigmoid(-margin_P)


def bradley_terry(settings: AlgorithmSettings, scores_T: Tensor, batch: Batch) -> Pairs:
    """Return the reward model's loss (Ouyang et al. 2022).

    Each sequence has one trained token, which carries its score.
    """
    chosen, rejected = batch.totals(scores_T).view(-1, 2).T
    return Pairs(chosen, rejected, _logistic(chosen - rejected, settings.label_smoothing))


def _log_ratios(log_probs_T: Tensor, batch: Batch) -> Tensor:
    return batch.totals(log_probs_T - given(batch.ref_log_probs_T))


def sigmoid(settings: AlgorithmSettings, log_probs_T: Tensor, batch: Batch) -> Pairs:
    """Return the DPO loss (Rafailov et al. 2023)."""
    chosen, rejected = settings.beta * _log_ratios(log_probs_T, batch).view(-1, 2).T
    return Pairs(chosen, rejected, _logistic(chosen - rejected, settings.label_smoothing))


def ipo(settings: AlgorithmSettings, log_probs_T: Tensor, batch: Batch) -> Pairs:
    """Return the IPO loss (Azar et al. 2023), with log-ratios averaged over tokens as in TRL."""
    chosen, rejected = (_log_ratios(log_probs_T, batch) / batch.totals(batch.trained_T.float())).view(-1, 2).T
    loss = (chosen - rejected - 1 / (2 * settings.beta)).square()
    return Pairs(settings.beta * chosen, settings.beta * rejected, loss)


PAIR_LOSSES: dict[str, Callable[[AlgorithmSettings, Tensor, Batch], Pairs]] = {
    "bradley_terry": bradley_terry,
    "sigmoid": sigmoid,
    "ipo": ipo,
}


def pair_loss(settings: AlgorithmSettings, output: PolicyOutput | ValueOutput, batch: Batch) -> Loss:
    """Return this micro-batch's share of the mean loss over the update's pairs.

    The loss weights have to add up to the same total for every sequence.
    """
    pairs = PAIR_LOSSES[settings.loss](settings, output[0], batch)
    weights_P = batch.totals(given(batch.loss_weights_T)).view(-1, 2).sum(1)
    means = {"loss": pairs.loss_P, "accuracy": pairs.wins(), "chosen": pairs.chosen_P, "rejected": pairs.rejected_P}
    terms = {f"train/{name}": (weights_P * values_P).sum() for name, values_P in means.items()}
    return Loss(terms["train/loss"], terms, {})

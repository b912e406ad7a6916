"""All of a run's reward functions, and one step's calls to them."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from framework.rewards.processes import Outcome, RewardCall, RewardFunction
from framework.settings.schema import RewardSettings, RewardTerm
from framework.user_code import refuse_run_within_import


class RewardFunctions(ExitStack):
    def __init__(self, settings: RewardSettings) -> None:
        super().__init__()
        refuse_run_within_import()
        self._settings = settings
        self.terms: dict[str, RewardTerm] = {}
        self.running: dict[str, RewardFunction] = {}

    def start(self, terms: Mapping[str, RewardTerm]) -> None:
        for name, term in terms.items():
            function = RewardFunction(self._settings.key_of(name), term, self._settings)
            self.terms[name], self.running[name] = term, self.enter_context(closing(function))

    def require_columns(self, columns: Collection[str]) -> None:
        for function in self.running.values():
            function.require_columns(columns)


class Scoring:
    """One step's reward calls. Each group is scored as it arrives, except by a function in verl's batch form."""

    def __init__(self, functions: RewardFunctions) -> None:
        self._functions = functions.running
        self._groups: dict[int, Sequence[RewardCall]] = {}
        self._futures: dict[str, dict[int, list[Future[list[Outcome]]]]] = {name: {} for name in self._functions}

    def add(self, group: int, calls: Sequence[RewardCall]) -> None:
        self._groups[group] = calls
        for name, function in self._functions.items():
            if function.form != "batch":
                self._futures[name][group] = function.submit(calls)

    def finish(self) -> None:
        all_calls = [call for _, calls in sorted(self._groups.items()) for call in calls]
        for name, function in self._functions.items():
            if function.form == "batch":
                self._futures[name][0] = function.submit(all_calls)

    def outcomes(self) -> dict[str, list[Outcome]]:
        """Wait for each function's outcomes, and return them in the order of the groups' numbers."""
        return {
            name: [outcome for group in sorted(futures) for future in futures[group] for outcome in future.result()]
            for name, futures in self._futures.items()
        }

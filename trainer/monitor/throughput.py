"""The throughput of a step's two parts, making experience and learning, and their use of the devices."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from framework.metrics import Metrics
from framework.planning.memory import GIB
from trainer.callbacks import Callback, Event
from workers.pool import Pool
from workers.roles.cost import Cost
from workers.roles.devices import Devices

log = logging.getLogger("windlass")

_PHASES = {
    "experience": ("gen", "reward", "old_log_prob", "ref", "values", "adv"),
    "learning": ("update_critic", "update_actor"),
}
_SUMMARY = {
    "samples_per_s": "{:.1f} samples/s",
    "tokens_per_s": "{:,.0f} tokens/s",
    "tflops_per_device": "{:.3g} TFLOP/s per device",
    "share_of_peak": "{:.0%} of its peak",
}
_DOUBTFUL_SHARE = 0.5  # the share at which to doubt a measured peak, since the cores may have been busy


class Throughput(Callback):
    def __init__(self, pool: Pool, peak_tflops: float | None, dtype_setting: str) -> None:
        """Compare throughput with `peak_tflops` or, if that is None, with the peak of this pool's device."""
        self._is_given = bool(peak_tflops)
        self._ask_device = lambda: Devices(pool).peak_tflops(dtype_setting) or 0.0
        self._peak_tflops = peak_tflops or self._ask_device()
        self._checked_tflops = 0.0  # the last rate that prompted a new measurement of the peak
        self._sums: dict[str, float] = defaultdict(float)  # each rate times its seconds, and the total seconds
        self._steps = 0

    def measure(self, metrics: Metrics, costs: Mapping[str, list[Cost]]) -> Metrics:
        """Return a step's rates and peaks of memory, given its timings and the workers' costs by phase."""
        found, self._steps = Metrics(), self._steps + 1
        for phase, own in costs.items():
            found[f"perf/peak_gib/{phase}"] = max(usage.peak_bytes for cost in own for usage in cost.usages) / GIB
        found["perf/device_s"] = sum(
            max(usage.seconds for usage in cost.usages) for own in costs.values() for cost in own
        )
        # Use the whole sampling time, since a step does not wait for sampling that ran in the background.
        times = metrics | {"timing_s/gen": metrics.get("perf/sampling_s", 0)}
        for part, phases in _PHASES.items():
            if own := [cost for phase in phases for cost in costs.get(phase, ())]:
                seconds = sum(times.get(f"timing_s/{phase}", 0) for phase in phases)
                rates = self._rates(own, seconds, metrics)
                found |= {f"perf/{part}/{name}": value for name, value in rates.items()}
                for name, value in (rates | {"seconds": 1}).items() if self._steps > 1 else ():
                    self._sums[f"{part}/{name}"] += value * seconds
        return found

    def _rates(self, costs: list[Cost], seconds: float, metrics: Metrics) -> Metrics:
        devices = sum(pool.size for pool in {cost.pool for cost in costs})
        flops = [usage.flops for cost in costs for usage in cost.usages]
        times = [[usage.seconds for usage in cost.usages] for cost in costs]
        rates = {
            "samples_per_s": metrics["perf/samples"] / seconds,
            "tokens_per_s": metrics["perf/total_num_tokens"] / seconds,
            "tflops_per_device": sum(own.useful for own in flops) / devices / seconds / 1e12,
            "recomputed_tflops_per_device": sum(own.recomputed for own in flops) / devices / seconds / 1e12,
            "slowest_rank": sum(map(max, times)) / sum(map(fmean, times)),
        }
        self._check_peak(rates["tflops_per_device"])
        return rates | self._share_of_peak(rates["tflops_per_device"])

    def _check_peak(self, tflops: float) -> None:
        """Measure the peak again whenever a rate near it is clearly the best so far.

        Other load can only lower a measurement, so the highest is kept.
        """
        is_doubtful = tflops > max(_DOUBTFUL_SHARE * self._peak_tflops, 1.1 * self._checked_tflops)
        if is_doubtful and self._peak_tflops and not self._is_given:
            self._peak_tflops, self._checked_tflops = max(self._peak_tflops, self._ask_device()), tflops

    def _share_of_peak(self, tflops: float) -> Metrics:
        """Return the rate's share of the peak, or nothing if it exceeds a measured peak, which must then be wrong."""
        return {"share_of_peak": tflops / self._peak_tflops} if self._is_given or tflops < self._peak_tflops else {}

    def on_run_end(self, event: Event) -> None:
        for part in _PHASES:
            if seconds := self._sums.get(f"{part}/seconds"):
                means = {name: self._sums[f"{part}/{name}"] / seconds for name in _SUMMARY if name != "share_of_peak"}
                means |= self._share_of_peak(means["tflops_per_device"])
                figures = ", ".join(_SUMMARY[name].format(value) for name, value in means.items())
                log.info("%s, after the first step: %s.", part.capitalize(), figures)

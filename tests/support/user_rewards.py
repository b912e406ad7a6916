"""Reward functions as a user would write them."""

import zlib


def varied(data_source, solution_str, ground_truth, extra_info):
    """Return an arbitrary but repeatable score, which is the same for all samples of a row whose answer is "flat"."""
    return 0.1 if ground_truth == "flat" else zlib.crc32(solution_str.encode()) / 2**31 - 1


def share_of_a(data_source, solution_str, ground_truth, extra_info):
    return solution_str.count("a") / 6


def fails_on_odd(data_source, solution_str, ground_truth, extra_info):
    if zlib.crc32(solution_str.encode()) % 2 or ground_truth == "flat":
        raise ValueError("odd")
    return varied(data_source, solution_str, ground_truth, extra_info)

def score(solution_str, **_):
    return sum(map(ord, solution_str)) % 7 / 3

"""Chooses the cases that `make test` runs of a test marked `covering`. The others get the mark `full`."""

from collections import defaultdict

import pytest


def mark_the_rest_as_full(items, checks_ids):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("covering"):
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        ids = cases[0].get_closest_marker("covering").args
        kept = [case for case in cases if case.callspec.id in ids] if ids else with_each_value(cases)
        if checks_ids and len(kept) < len(ids):
            raise pytest.UsageError(f"{cases[0].originalname} lacks one of the cases {ids}.")
        for case in cases:
            if case not in kept:
                case.add_marker(pytest.mark.full)


def with_each_value(cases):
    """Returns few cases among which each value of each parameter occurs, and the values about equally often."""
    values = {case: [(name, id(value)) for name, value in case.callspec.params.items()] for case in cases}
    uses = {value: 0 for case in cases for value in values[case]}
    kept = []
    while 0 in uses.values():
        kept.append(max(cases, key=lambda case: _worth([uses[value] for value in values[case]])))
        for value in values[kept[-1]]:
            uses[value] += 1
    return kept


def _worth(uses):
    return uses.count(0), -sum(uses)

"""A function with a set-up. Each result shows every set-up that its runner has had."""

factors = []


def setup(value):
    factors.append(value["factor"])


def scale(number):
    return [number * factor for factor in factors]

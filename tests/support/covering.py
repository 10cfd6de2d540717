"""A covering array: few cases, in which every possible pair of two factors' values occurs."""

import random
from itertools import combinations, cycle


def pairs_in(case):
    return {frozenset(pair) for pair in combinations(case.items(), 2)}


def in_turn(values, variants):
    """Pairs each value with one variant, taking the variants in turn."""
    return list(zip(values, cycle(variants)))


class Covering:
    """`needs` maps (factor, value) to the values that it allows of other factors.

    A `rare` factor leaves its first value only where that covers a new pair.
    """

    def __init__(self, factors, needs, rare=()):
        self.factors, self.rare = factors, rare
        self.clashes = {(name, value): set() for name in factors for value in factors[name]}
        for one, allowed in needs.items():
            for other in ((name, value) for name in allowed for value in factors[name]):
                if other[1] not in allowed[other[0]]:
                    self.clashes[one].add(other)
                    self.clashes[other].add(one)

    def _options(self, name, chosen):
        return [(name, value) for value in self.factors[name] if not self.clashes[name, value] & chosen]

    def _completed(self, chosen, names, order):
        """Backtracks. A factor that has at most one value left goes first."""
        if not names:
            return chosen
        name = next((name for name in names if len(self._options(name, chosen)) < 2), names[0])
        rest = [other for other in names if other != name]
        tries = (self._completed(chosen | {one}, rest, order) for one in order(name, chosen))
        return next(filter(None, tries), None)

    def cases(self, seed):
        """Each case starts from a missing pair, and then takes the values that cover the most others."""
        draw, cases = random.Random(seed), []
        missing = {
            one: {other for other in self.clashes if other[0] != one[0]} - self.clashes[one]
            for one in self.clashes
        }

        def best_first(name, chosen):
            def gain(one):
                return len(missing[one] & chosen), name not in self.rare and draw.random()

            return sorted(self._options(name, chosen), key=gain, reverse=True)

        while any(missing.values()):
            first = max(missing, key=lambda one: len(missing[one]))
            second = max(filter(missing[first].__contains__, missing), key=lambda one: len(missing[one]))
            names = [name for name in self.factors if name not in (first[0], second[0])]
            tries = [
                self._completed({first, second}, draw.sample(names, len(names)), best_first) for _ in range(8)
            ]
            best = max(tries, key=lambda case: sum(len(missing[one] & case) for one in case or ()))
            for one in best or (first, second):
                missing[one] -= best or {first, second}
            if best:
                cases.append({name: dict(best)[name] for name in self.factors})
        return cases

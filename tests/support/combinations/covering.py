"""Draws in which every pair of feature values occurs, found greedily as in AETG (Cohen et al., 1997).

A draw is a dictionary with a value for each feature. The sequence of draws depends on the seed alone.
"""

import functools
import itertools
import random

from tests.support.combinations.features import AXES, FEATURES, PLAINEST, RULES

_RULES = [(rule, rule.features) for rule in RULES]
_RULED = list(dict.fromkeys(name for _, names in _RULES for name in names))
_RULES_OF = {name: [(rule, names) for rule, names in _RULES if name in names] for name in _RULED}


def broken_rules(draw):
    """Return the rules that the draw breaks. A rule that needs a feature which the draw lacks is passed over."""
    return [
        rule for rule, names in _RULES if all(name in draw for name in names) and rule.is_broken(*map(draw.get, names))
    ]


def pairs_of(draw):
    """Return each pair of the draw's (feature, value) items, in the order of `FEATURES`."""
    return itertools.combinations([(name, draw[name]) for name in FEATURES], 2)


def _values_for(name, partial, allowed):
    """Yield the feature's values that break only `allowed` rules beside the partial draw."""
    known = {*partial, name}
    rules = [(rule, names) for rule, names in _RULES_OF[name] if rule not in allowed and known.issuperset(names)]
    for value in FEATURES[name]:
        draw = partial | {name: value}
        if not any(rule.is_broken(*map(draw.get, names)) for rule, names in rules):
            yield value


def _can_be_completed(partial, names, allowed):
    """Whether `names` can be given values. It takes each feature's first value that fits, until one has none.

    Then it tries each value of that feature before the others, so it does not search among features that play no part.
    """
    draw = dict(partial)
    for name in (name for name in names if name not in partial):
        if not (first := list(itertools.islice(_values_for(name, draw, allowed), 1))):
            values = _values_for(name, partial, allowed)
            return any(_can_be_completed(partial | {name: value}, names, allowed) for value in values)
        draw[name] = first[0]
    return True


def _is_possible(partial, allowed=()):
    """Whether the features that the partial draw lacks can be given values that break only `allowed` rules."""
    return all(
        _has_values_for(frozenset(each for each in partial.items() if each[0] in linked), linked, allowed)
        for linked in _linked_features()
    )


@functools.cache
def _has_values_for(items, names, allowed):
    return {*broken_rules(dict(items))} <= {*allowed} and _can_be_completed(dict(items), names, allowed)


@functools.cache
def _linked_features():
    """Split the ruled features into groups that no rule joins, so that each group can be searched by itself."""
    groups = []
    for _, names in _RULES:
        joined = {*names}.union(*(group for group in groups if group & {*names}))
        groups = [group for group in groups if not group & joined] + [joined]
    return [tuple(name for name in _RULED if name in group) for group in groups]


@functools.cache
def pairs():
    """Return the pairs that can be trained, and for each pair that Packtrain must refuse, the rules that say so."""
    items = [(name, value) for name, values in FEATURES.items() for value in values]
    trainable, refused = [], {}
    for pair in itertools.combinations(items, 2):
        if pair[0][0] == pair[1][0]:
            continue
        if _is_possible(dict(pair)):
            trainable.append(pair)
        elif (rules := tuple(broken_rules(dict(pair)))) and all(rule.refusal for rule in rules):
            refused[pair] = rules
    return trainable, refused


def _draw_around(pair, uncovered, generator, allowed=()):
    """Give each other feature in turn the value that adds the most uncovered pairs."""
    order = {name: number for number, name in enumerate(FEATURES)}
    draw = dict(pair)

    def gain(name, value):
        own = name, value
        new = sum(((own, each) if order[name] < order[each[0]] else (each, own)) in uncovered for each in draw.items())
        is_cheaper = name in AXES and value == PLAINEST[name]
        return new, generator.random() + 0.5 * is_cheaper  # most ties go to the draw with fewer ranks

    for name in generator.sample(list(FEATURES), len(FEATURES)):
        if name not in draw:
            ranked = sorted(FEATURES[name], key=functools.partial(gain, name), reverse=True)
            draw[name] = next(value for value in ranked if _is_possible(draw | {name: value}, allowed))
    return {name: draw[name] for name in FEATURES}


def covering(seed):
    """Yield draws that Packtrain must train, until every trainable pair has occurred."""
    generator = random.Random(seed)
    waiting = generator.sample(pairs()[0], len(pairs()[0]))
    uncovered = set(waiting)
    for pair in waiting:
        if pair in uncovered:
            yield (draw := _draw_around(pair, uncovered, generator))
            uncovered.difference_update(pairs_of(draw))


def refusals(seed):
    """Yield a draw for each pair that Packtrain must refuse. Its other features break no further rule."""
    generator = random.Random(seed)
    for pair, rules in pairs()[1].items():
        if _is_possible(dict(pair), rules):
            yield _draw_around(pair, set(), generator, rules)


def draws(seed=0):
    """Yield one covering after another, without end."""
    return itertools.chain.from_iterable(covering(f"{seed}/{number}") for number in itertools.count())

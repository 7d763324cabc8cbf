import math
import random

from packtrain.trainer.step.spikes import WINDOW, is_spike, remember


def flagged(pairs):
    recent, found = (), []
    for number, pair in enumerate(pairs):
        found += [number] if is_spike(recent, *pair) else []
        recent = remember(recent, *pair)
    return found


def noisy(count, loss_noise=0.01, norm_noise=0.2):
    draw = random.Random(0)
    trend = (2 + 9 * math.exp(-n / 50) for n in range(count))
    return [(loss * draw.lognormvariate(0, loss_noise), draw.lognormvariate(0, norm_noise)) for loss in trend]


def test_noise_and_the_fall_at_the_start_are_no_spike():
    assert flagged(noisy(3000)) == flagged(noisy(3000, 0.15, 0.5)) == []


def test_a_jump_in_either_figure_is_one_and_does_not_hide_the_next():
    pairs = noisy(400)
    pairs[300], pairs[302], pairs[304] = (2.6, 1.0), (2.0, 20.0), (math.nan, math.inf)
    assert [each for each in flagged(pairs) if each != 304] == [300, 302]


def test_a_lasting_rise_is_skipped_for_half_a_window_at_most():
    pairs = [(loss + 2 * (number >= 300), norm) for number, (loss, norm) in enumerate(noisy(400))]
    assert set(flagged(pairs)) <= set(range(300, 301 + WINDOW // 2))
    assert 300 in flagged(pairs)

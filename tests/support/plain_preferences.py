"""The preference losses as their papers state them. Scores and counts of tokens are [pairs, 2], the chosen first."""

import torch


def _lead(values):
    return values[:, 0] - values[:, 1]


def _smoothed(margin, objective):
    wrong = objective.label_smoothing or 0
    return -(1 - wrong) * margin.sigmoid().log() - wrong * (-margin).sigmoid().log()


def dpo(log_ratios, counts, objective):
    return _smoothed(objective.beta * _lead(log_ratios), objective)


def ipo(log_ratios, counts, objective):
    return (_lead(log_ratios / counts) - 1 / (2 * objective.beta)) ** 2


def simpo(scores, counts, objective):
    return _smoothed(objective.beta * _lead(scores / counts) - objective.gamma, objective)


def odds_ratio(mean_scores, beta):
    odds = mean_scores.exp() / (1 - mean_scores.exp())
    return -beta * (odds[:, 0] / odds[:, 1]).log().sigmoid().log()


def reward(rewards, center):
    return -_lead(rewards).sigmoid().log() + center * rewards.sum(1) ** 2


def kto(log_ratios, is_desirable, baseline, objective):
    good = objective.desirable_weight * (1 - (objective.beta * (log_ratios - baseline)).sigmoid())
    bad = objective.undesirable_weight * (1 - (objective.beta * (baseline - log_ratios)).sigmoid())
    return torch.where(is_desirable, good, bad)

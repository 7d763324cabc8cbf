"""The losses that sum by sequence, with the features that cut a sequence or change what shares its micro-batch."""

import pytest

from tests.support.combinations.cases import traced_case
from tests.support.combinations.features import PLAINEST

pytestmark = pytest.mark.slow
POLICY = PLAINEST | {"objective": "policy"}


@pytest.mark.parametrize(
    "features",
    [
        {"policy_loss": "grpo", "context": 2, "work": "in tiles", "validation": True},
        {"policy_loss": "dr_grpo", "pipeline": 2, "trainer": True, "exact": True},
        {"policy_loss": "gspo", "data": 4, "zero": 3, "trainer": True, "micro_size": 2},
        {"policy_loss": "cispo", "tensor": 2, "micro_size": 3},
    ],
    ids=lambda features: features["policy_loss"],
)
def test_a_loss_trains_as_one_rank_and_transformers_do(checker, features):
    checker.check_draw(POLICY | features)


def test_a_loss_by_sequence_makes_no_further_wait_for_a_gpu(checker):
    checker.check_draw(POLICY | {"policy_loss": "gspo", "data": 2}, traced_case)

import pytest

from tests.fuzz import TARGETS, target


@pytest.mark.parametrize("name", TARGETS)
def test_the_properties_of_a_target_hold_for_its_seeds(name):
    module = target(name)
    assert module.SEEDS and module.WORDS
    for seed in module.SEEDS:
        module.check(seed)

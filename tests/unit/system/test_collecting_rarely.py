import gc

import pytest

import expbench


@pytest.mark.parametrize("first", [0, 700])
def test_the_python_api_leaves_its_callers_collector_as_it_was(first):
    before = gc.get_threshold()
    gc.set_threshold(first, 11, 12)
    try:
        with pytest.raises(expbench.ConfigError):
            expbench.predict("model=none_such")
        assert gc.get_threshold()[:2] == (first, 11)
    finally:
        gc.set_threshold(*before)

"""The examples of the docs that import torchvision, which only this environment has."""

import pytest
from test_docs import NEED_TORCHVISION, run_example


@pytest.mark.parametrize("block", NEED_TORCHVISION, ids=lambda block: block.page.stem)
def test_example(block, project):
    run_example(block)


def test_there_is_one():
    assert NEED_TORCHVISION

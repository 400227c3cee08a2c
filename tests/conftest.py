import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.bench import Bench  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)

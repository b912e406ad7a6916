import functools
from pathlib import Path

import pytest
import tiny
from harness import settings_of

from framework.sources import quiet_transformers
from workers.pool import open_pool

quiet_transformers()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(family)` is the folder of a tiny model that tests share, and so must not change."""
    return functools.cache(
        lambda family="llama", **options: tiny.save_model(tmp_path_factory.mktemp(family), family, **options)
    )


@pytest.fixture
def pool():
    """One rank in this process, on an accelerator if there is one."""
    with open_pool(settings_of("cluster.launcher=inline").cluster) as opened:
        yield opened


@pytest.fixture(scope="module")
def two_ranks():
    with open_pool(settings_of("cluster.device=cpu", "cluster.devices_per_node=2").cluster) as opened:
        yield opened


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}")
    return folder

import functools
from pathlib import Path

import pytest
import tiny
from harness import pool_of

from engine.registry import find_device, known_devices
from framework.sources import quiet_transformers

quiet_transformers()


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="run the device tests on this; default: on all that are here")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        here = [device.name for device in known_devices() if device.count()]
        metafunc.parametrize("device", metafunc.config.getoption("device") or here, scope="module")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(family)` is the folder of a tiny model that tests share, and so must not change."""
    return functools.cache(
        lambda family="llama", **options: tiny.save_model(tmp_path_factory.mktemp(family), family, **options)
    )


@pytest.fixture
def pool(device):
    """One rank in this process."""
    with pool_of(f"cluster.device={device}", "cluster.launcher=inline") as opened:
        yield opened


@pytest.fixture(scope="module")
def two_ranks(device):
    """Two ranks in a private Ray."""
    if find_device(device).ray_resources and find_device(device).count() < 2:
        pytest.skip(f"this machine has only one {device} device")
    with pool_of(f"cluster.device={device}", "cluster.devices_per_node=2") as opened:
        yield opened


@pytest.fixture(params=["pool", pytest.param("two_ranks", marks=pytest.mark.slow)])
def ranks(request, device):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def own_device_locks(tmp_path, monkeypatch):
    """So that a test can use a device that the module's `two_ranks` holds."""
    monkeypatch.setenv("WINDLASS_LOCK_DIR", str(tmp_path.with_name(f"{tmp_path.name}-locks")))


@pytest.fixture(autouse=True)
def own_token_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("framework.data.corpus.default_cache", lambda: tmp_path.with_name(f"{tmp_path.name}-cache"))


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}")
    return folder

import functools
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import torch
from harness import ROOT, pool_of

from engine.registry import find_device, known_devices
from engine.sampler.backend import vllm_version
from framework.models.sources import quiet_transformers
from workers.pool import broadcast, environment
from workers.process.worker import Worker

pytest.register_assert_rewrite("drivers", "learning")
quiet_transformers()

# Tests that take minutes begin first, so that no core is left idle at the end.
FOLDERS_IN_ORDER = ["cluster", "workers", "end_to_end", "trainer", "engine", "framework"]


def pytest_configure(config):
    config.addinivalue_line("markers", "long: in a file whose tests add up to too much for scripts/test.sh --quick")


# These files import clients that the environment of scripts/test_oldest.sh cannot have beside its old pydantic.
collect_ignore_glob = [] if find_spec("agents") else ["*/test_endpoint_server.py", "*/test_program_episodes.py"]


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="run the device tests on this; default: on all that are here")
    parser.addoption("--device-only", action="store_true", help="leave out the tests that use no device")
    parser.addoption("--require-vllm", action="store_true", help="fail, not skip, without vLLM")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        here = [device.name for device in known_devices() if device.count()]
        metafunc.parametrize("device", metafunc.config.getoption("device") or here, scope="module")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a function that gives the folder of a family's tiny model. Tests share it, and must not change it."""
    return functools.cache(
        lambda family="llama", **options: tiny.save_model(tmp_path_factory.mktemp(family), family, **options)
    )


@pytest.fixture
def pool(device):
    """Yield a pool of one rank, in this process."""
    with pool_of(f"cluster.device={device}", "cluster.launcher=inline") as opened:
        yield opened


def uses_two_ranks(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "two_ranks" in item.fixturenames or parameters.get("ranks") == "two_ranks"


def place_of(item):
    """Return the key by which tests are put in order. Those on two ranks follow the clusters'."""
    folders = (place for place, name in enumerate(FOLDERS_IN_ORDER) if ROOT / "tests" / name in item.path.parents)
    return 0.5 if uses_two_ranks(item) else next(folders, len(FOLDERS_IN_ORDER))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Keep a file's tests in one process, except for those on two ranks, which all share one Ray."""
    if config.getoption("device_only"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    for item in items:
        if item.get_closest_marker("vllm") and not (vllm_version() or config.getoption("require_vllm")):
            item.add_marker(pytest.mark.skip("vLLM is not installed; scripts/test_vllm.sh runs this"))
        item.add_marker(pytest.mark.xdist_group("two_ranks" if uses_two_ranks(item) else item.path.stem))
    yield  # xdist reads the groups, and pytest orders the tests by their fixtures
    items.sort(key=place_of)


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Compute on one thread in this process. Tiny models gain nothing from more, and other tests need the cores."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.devices.cpu.usable_cores", lambda: 1)
        yield


class SharedRanks(ExitStack):
    pool = None

    def close(self):
        self.pool = None
        super().close()


@pytest.fixture(scope="session")
def shared_ranks():
    with SharedRanks() as shared:
        yield shared


@pytest.fixture(autouse=True)
def ray_is_free_for_other_tests(request, shared_ranks):
    if not uses_two_ranks(request.node):
        shared_ranks.close()


@pytest.fixture
def two_ranks(device, shared_ranks, tmp_path_factory):
    """Return a pool of two ranks in a private Ray."""
    if find_device(device).ray_resources and find_device(device).count() < 2:
        pytest.skip(f"this machine has only one {device} device")
    if shared_ranks.pool is None or shared_ranks.pool.device.name != device:
        shared_ranks.close()
        with environment({"WINDLASS_LOCK_DIR": str(tmp_path_factory.mktemp("locks"))}):
            opened = pool_of(f"cluster.device={device}", "cluster.devices_per_node=2")
            shared_ranks.pool = shared_ranks.enter_context(opened)
    broadcast(shared_ranks.pool, Worker.set_offload, False)
    return shared_ranks.pool


@pytest.fixture(params=["pool", pytest.param("two_ranks", marks=pytest.mark.slow)])
def ranks(request, device):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def own_device_locks(tmp_path, monkeypatch):
    """Let a test use a device that `two_ranks` holds."""
    monkeypatch.setenv("WINDLASS_LOCK_DIR", str(tmp_path.with_name(f"{tmp_path.name}-locks")))


@pytest.fixture(scope="session", autouse=True)
def no_test_uses_the_real_cache(tmp_path_factory):
    with environment({"WINDLASS_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}):
        yield


@pytest.fixture(autouse=True)
def own_token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WINDLASS_CACHE_DIR", str(tmp_path.with_name(f"{tmp_path.name}-cache")))


@pytest.fixture
def require_flash():
    """Return a function that skips a test where this torch has no flash kernel for shared key heads."""

    def require(device_name):
        if device_name == "cpu" and torch.__version__ < "2.9":
            pytest.skip("torch's flash attention for the CPU takes shared key heads only from 2.9")

    return require


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}")
    return folder

import functools
import multiprocessing
import os
import signal
import sys
import tempfile

# Before anything is imported. Child processes inherit these.
os.environ.update(
    OMP_NUM_THREADS="1",  # tests run side by side, and bit-identical weights need equal thread counts
    HF_ENDPOINT="http://127.0.0.1:9",  # test_hub.py starts a server and names it; nothing else may be reached
    HF_HOME=tempfile.mkdtemp(prefix="hf-home-"),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    NO_PROXY="127.0.0.1,localhost",
)
# A desktop must change no test. With --display, these two come back.
DISPLAYS = {name: os.environ.pop(name) for name in ("DISPLAY", "WAYLAND_DISPLAY") if name in os.environ}
for name in ("HF_TOKEN", "MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID", "PYOPENGL_PLATFORM", "SDL_VIDEODRIVER", "RAY_ADDRESS"):
    os.environ.pop(name, None)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite(
    "helpers", "host_runs", "host_methods", "array_helpers", "dataset_helpers", "fake_device"
)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


HAS_CUDA = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def only_marked_tests_see_a_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        # From torch 2.14, importing dynamo reads this function's `__wrapped__`.
        monkeypatch.setattr(torch.backends.mps, "is_available", functools.cache(lambda: False))
    elif not HAS_CUDA:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_sigterm_handler_of_an_earlier_test():
    """Ray leaves its handler behind, and a later test's forked children would inherit it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def forks(monkeypatch):
    """For envs that render nothing. After an earlier test's renderer, each worker would take seconds to start."""
    monkeypatch.setattr("rl_utils.envs._sharing.can_fork", lambda: sys.platform == "linux")


@pytest.fixture(autouse=True)
def no_warning_of_an_earlier_tests_renderer(monkeypatch):
    monkeypatch.setattr("rl_utils.envs.workers._warned_modules", {"helpers", *filter(is_test, sys.modules)})


def is_test(module):
    return module.startswith("test_")


@pytest.fixture
def unseen_windows(monkeypatch):
    """For --watch with no display."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    # SDL reads that variable only as it starts, and an earlier test may have left it running with its offscreen
    # driver. Closing a window of that driver terminates the EGL display, which MuJoCo uses too and never reopens.
    if pygame := sys.modules.get("pygame"):
        pygame.display.quit()


@pytest.fixture
def toy_pixels(monkeypatch):
    import helpers

    helpers.use_toy_pixels(monkeypatch)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    import huggingface_hub.constants
    from fake_hub import Hub

    from rl_utils.huggingface import client

    server, constants = Hub(), huggingface_hub.constants
    monkeypatch.setenv("HF_TOKEN", "dummy")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(client, "_RETRY_DELAYS", (0, 0))
    yield server
    server.shutdown()
    server.server_close()


def pytest_addoption(parser):
    parser.addoption("--dummy-accelerator", action="store_true", help="have torch count a device, as beside a GPU")
    parser.addoption("--display", action="store_true", help="keep the display, for the tests marked `rendering`")


def pytest_configure(config):
    if config.getoption("--display"):
        if sys.platform == "linux" and not DISPLAYS:
            raise pytest.UsageError("--display needs a display: start pytest with `xvfb-run -a`")
        os.environ.update(DISPLAYS)
    if config.getoption("--dummy-accelerator"):
        torch.utils.backend_registration._setup_privateuseone_for_python_backend("dummy")
        torch.ones(1, requires_grad=True).backward()  # This starts autograd's thread for the device.
    # Importing TorchRL makes "spawn" every test's way to start a process, unless one has been settled already.
    multiprocessing.set_start_method(multiprocessing.get_start_method(), force=True)

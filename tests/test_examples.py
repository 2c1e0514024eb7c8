import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, run_python

import torch_poc as tp


def test_train_lm_learns_and_goes_on_exactly_after_an_interrupt(tmp_path):
    def command(name):
        return [ROOT / "examples/train_lm.py", "--steps", "60", "--out", tmp_path / name]

    def losses(name):
        return torch.load(next((tmp_path / name).glob("*/checkpoint.pt")), weights_only=True)["losses"]

    run_python(*command("unbroken"))
    with subprocess.Popen([sys.executable, *command("broken")], stderr=subprocess.PIPE, text=True) as run:
        while "loss=" not in run.stderr.readline():
            assert run.poll() is None
        run.send_signal(signal.SIGINT)
        run.communicate()
    assert 0 < len(losses("broken")) < 60
    assert "Resuming" in run_python(*command("broken"))
    assert losses("broken") == pytest.approx(losses("unbroken"), rel=1e-3)
    assert losses("broken")[-1] < 0.6 * losses("broken")[0]


def test_drop_in_trains_alike_with_both_loaders():
    losses = re.findall(r"loss (\S+)", run_python(ROOT / "examples/drop_in.py", "--samples", 1024, "--workers", 1))
    assert len(losses) == 4 and losses[:2] == losses[2:]


def test_hub_uses_the_installed_package(tmp_path):
    np.arange(64, dtype=np.uint16).tofile(tmp_path / "a.bin")
    ds = torch.hub.load(str(ROOT), "token_pipeline", str(tmp_path / "*.bin"), 4, 16, source="local")
    assert isinstance(ds, tp.Dataset) and sorted(next(iter(ds)).flatten().tolist()) == list(range(64))


def test_hub_builds_the_package_where_it_is_not_installed(tmp_path, monkeypatch):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "runs", "tests"))
    # An environment with the dependencies, but without the .pth file through which the package is installed.
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("platlib")).iterdir():
        if "torch_poc" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("TORCH_POC_CUDA", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [tmp_path / "env/bin/python", checkout / "examples/hub.py"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.splitlines()[-2:] == ["[666, 1, 2, 3]", "[666, 5, 6, 7]"], result.stderr
    assert (checkout / "build/hub/torch_poc").is_dir()

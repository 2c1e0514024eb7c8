"""Real jobs on loopback. A launch is slow, so each makes many checks: see rank_jobs.py and trainer_jobs.py."""

import os
import socket
import subprocess
import sys

import pytest
from helpers import ROOT, run_python
from rank_data import write_ids

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "ACCELERATE_USE_CPU": "1",
    "HF_HUB_OFFLINE": "1",
}


def torchrun(ranks, script, *arguments, cwd, fails=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, ROOT / script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=os.environ | ENVIRONMENT, **pipes) as job:
        try:
            output = job.communicate(timeout=160)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun then ends its ranks, which a kill would leave behind.
            pytest.fail(f"the job hangs:\n{job.communicate()[0]}")
    assert bool(job.returncode) == fails, output
    return output


@pytest.fixture
def data(tmp_path):
    write_ids(tmp_path / "shards", [10, 7])
    write_ids(tmp_path / "a", [40, 3, 17, 0, 25, 9, 30])
    write_ids(tmp_path / "b", [60, 21], first=1000)
    return tmp_path


def test_a_job_whose_rank_is_killed_restarts_on_more_ranks(data):
    output = torchrun(2, "tests/rank_jobs.py", "crash", data, cwd=data, fails=True)
    assert "SIGKILL" in output and (data / "file/seen.json").exists(), output
    torchrun(3, "tests/rank_jobs.py", "grow", data, cwd=data)


def test_trainers_lose_and_repeat_nothing(tmp_path):
    torchrun(2, "tests/trainer_jobs.py", "two_ranks", tmp_path, cwd=tmp_path)
    run_python(ROOT / "tests/trainer_jobs.py", "one_rank", tmp_path, cwd=tmp_path, env=os.environ | ENVIRONMENT)


def test_the_example_resumes_on_another_world_size(tmp_path):
    first = torchrun(2, "examples/ddp.py", "--out", tmp_path, "--steps", 20, "--device", "cpu", cwd=tmp_path)
    second = torchrun(1, "examples/ddp.py", "--out", tmp_path, "--steps", 40, "--device", "cpu", cwd=tmp_path)
    assert "step 20:" in first and "resumed at step 20" in second and "step 40:" in second
    assert float(second.split("loss ")[-1].split()[0]) < float(first.split("loss ")[1].split()[0])


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu_hand_over_to_nccl(data):
    torchrun(2, "tests/rank_jobs.py", "gloo_on_gpu", data, cwd=data)
    torchrun(1, "tests/rank_jobs.py", "nccl", data, cwd=data)

import multiprocessing
import os

import pytest
import torch

import torch_poc

NO_GPU = "no GPU"

# From Python 3.14 the default is a fork server, whose workers take seconds each. Tests of other methods name them.
multiprocessing.set_start_method("fork", force=True)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, where there is no GPU")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        count = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < count:
            if count == 1 and item.config.getoption("--require-gpu"):
                pytest.fail(NO_GPU)
            pytest.skip(NO_GPU if count == 1 else f"{NO_GPU}: needs {count}")


def fail_other_skips(report):
    """In CI, a test that did not run must not pass for one that did."""
    if os.environ.get("CI") and report.skipped and NO_GPU not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"only tests that need a GPU may skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_other_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_other_skips((yield))


@pytest.fixture(autouse=True)
def names_in_docstrings(doctest_namespace):
    doctest_namespace.update(tp=torch_poc, torch=torch)

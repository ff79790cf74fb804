"""Runs the whole suite in two single-threaded workers, and a selection of tests in this process."""

import os

import pytest

WORKER_COUNT = 2  # each holds its own PyTorch and session fixtures


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    return WORKER_COUNT if config.args_source == pytest.Config.ArgsSource.TESTPATHS else 0


def pytest_configure(config):
    if config.getoption("numprocesses"):
        # Workers inherit it. Thread pools that compete for the same cores are several times slower.
        os.environ["OMP_NUM_THREADS"] = "1"

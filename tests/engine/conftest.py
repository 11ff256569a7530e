import logging
import os
from pathlib import Path

import pytest
import torch

from d2q.demo import generate_dataset
from d2q.engine.launch import TrainingJob
from tests.forked_process import ForkedProcess

MINIMAL_CONFIG_PATH = str(Path(__file__).with_name("minimal_config.py"))
TRAIN_NET = Path(__file__).parents[2] / "train_net.py"


@pytest.fixture(autouse=True)
def _restore_logging():
    """Training reconfigures the d2q logger, which other tests capture."""
    yield
    logger = logging.getLogger("d2q")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "scènes, v=1 (2)"
    generate_dataset(root, 3, 2, size=300)
    return root


@pytest.fixture(scope="session")
def make_job(dataset_root):
    """Build an in-process `TrainingJob` from the minimal config, an output directory and overrides."""

    def build_job(output_directory, *overrides, **options):
        paths = [f"data.root={dataset_root}", f"train.output_dir={output_directory}"]
        return TrainingJob(MINIMAL_CONFIG_PATH, [*paths, *overrides], **options)

    return build_job


@pytest.fixture(scope="session")
def start_training(dataset_root):
    """Start train_net.py on the minimal config in a new process group. `.wait_for_exit()` returns its log."""

    def start_process(
        output_directory, *arguments, fault="", launcher_arguments=(), use_new_interpreter=False
    ):
        paths = [f"data.root={dataset_root}", f"train.output_dir={output_directory}"]
        command = [*launcher_arguments, TRAIN_NET, "--config-file", MINIMAL_CONFIG_PATH, *paths, *arguments]
        environment = os.environ | {"D2Q_TEST_FAULT": fault, "OMP_NUM_THREADS": "1"}
        return ForkedProcess(command, environment, use_new_interpreter or bool(launcher_arguments))

    return start_process


@pytest.fixture(scope="session")
def completed_run_directory(start_training, tmp_path_factory):
    """The output directory of an uninterrupted run."""
    output_directory = tmp_path_factory.mktemp("finished") / "run, né"
    assert "Traceback" not in start_training(output_directory).wait_for_exit()
    return output_directory


@pytest.fixture(scope="session")
def load_final_state():
    """Load a run's EMA weights, training weights and optimizer state."""

    def load_state(output_directory, name="model_final.pth"):
        checkpoint = torch.load(output_directory / name, weights_only=True)
        return (
            checkpoint["model"],
            checkpoint["trainer"]["trained_weights"],
            checkpoint["trainer"]["optimizer"]["state"],
        )

    return load_state

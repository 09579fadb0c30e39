import os
from unittest.mock import patch

import huggingface_hub.constants
import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def offline_single_thread():
    """Avoid thread contention in tiny models, and undo the trainers' environment changes."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with patch.dict(os.environ), patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True):
        yield
    torch.set_num_threads(thread_count)

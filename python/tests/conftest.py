import pytest
import torch
from plain import DEVICE

torch.set_default_device(DEVICE)


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield

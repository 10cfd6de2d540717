import pytest
import torch

from dist_gnn.training.adam import Adam
from dist_gnn.training.optimizer import optimizer_tensors, restore_optimizer


@pytest.mark.parametrize(("first", "second"), [(Adam, torch.optim.Adam), (torch.optim.Adam, Adam)])
def test_our_adam_takes_torchs_steps_and_each_resumes_the_other(first, second):
    def trained(kinds):
        torch.manual_seed(0)
        weights, state = [torch.randn(3, 4, requires_grad=True) for _ in range(2)], None
        for kind in kinds:
            optimizer = kind(weights, lr=0.1, weight_decay=0.01)
            if state:
                assert restore_optimizer(optimizer, state, []) == 3
            for step in range(3):
                weights[0].grad = torch.randn(3, 4) if step == 1 else None
                weights[1].grad = torch.randn(3, 4)
                optimizer.step()
            state = optimizer_tensors(optimizer, 3)
        return torch.stack(weights)

    assert torch.equal(trained([first, second]), trained([torch.optim.Adam] * 2))

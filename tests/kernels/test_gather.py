import pytest
import torch

from dist_gnn.kernels.buffers import Buffers
from dist_gnn.kernels.gather import gather


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_buffer_is_used_again_only_when_nothing_refers_to_its_rows(dtype):
    torch.manual_seed(0)
    table, buffers = (20 * torch.randn(500, 301)).to(dtype), Buffers()
    first, second, larger = (torch.randint(500, (count,)).int() for count in (4000, 4100, 9000))
    rows = gather(table, first, buffers)
    address, kept = rows.data_ptr(), rows[:10].detach()
    del rows
    held = gather(table, second, buffers)
    assert torch.equal(held, table[second])
    assert torch.equal(kept, table[first[:10]])
    del kept
    assert gather(table, second, buffers).data_ptr() == address
    assert torch.equal(gather(table, larger, buffers), table[larger])


@pytest.mark.parametrize("row", [-1, 500])
def test_a_row_outside_the_table_is_refused(row):
    with pytest.raises(IndexError):
        gather(torch.zeros(500, 300), torch.full((4000,), row), Buffers())

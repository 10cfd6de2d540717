import pytest

from dist_gnn.config import ClusterConfig
from dist_gnn.runtime import capacity


@pytest.mark.parametrize(
    ("workers", "gpus", "on_demand", "takes_gpus", "fits"),
    [
        (1, "auto", 0, True, True),
        (2, "auto", 0, False, True),
        (2, 1, 0, True, False),
        (8, "auto", 2, True, True),
        (5, 0, 0, False, False),
    ],
)
def test_workers_take_gpus_where_there_are_or_can_be_enough(
    monkeypatch, workers, gpus, on_demand, takes_gpus, fits
):
    monkeypatch.setattr(capacity.ray, "cluster_resources", lambda: {"CPU": 4, "GPU": 1})
    monkeypatch.setattr(capacity, "_machines", lambda: [({"CPU": 4, "GPU": 1}, 1)])
    monkeypatch.setattr(capacity, "_possible_machines", lambda: [({"CPU": 48, "GPU": 4}, on_demand)])
    demand = capacity.Demand.of(ClusterConfig(workers=workers, gpus=gpus))
    assert ("GPU" in demand.resources, demand.shortfall() is None) == (takes_gpus, fits)

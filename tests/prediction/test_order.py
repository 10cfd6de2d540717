"""`predict --ids` answers in the order of the ids."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

import dist_gnn


@pytest.mark.parametrize("count", [2, 1500])  # fewer than the workers, and enough for a whole pass
@pytest.mark.parametrize(
    ("machines", "out"), [((), "out.parquet"), ((2, 1), "out.parquet"), ((2, 1), "out/")]
)
def test_the_rows_are_in_the_order_of_the_ids(trained, on_machines, tmp_path, count, machines, out):
    dist_gnn.predict(trained, tmp_path / "all.parquet")
    everything = pd.read_parquet(tmp_path / "all.parquet").set_index("id")
    ids = np.random.default_rng(0).choice(everything.index, count)  # some come twice
    pd.DataFrame({"id": ids}).to_csv(tmp_path / "ids.csv", index=False)
    with on_machines(*machines) if machines else nullcontext():
        dist_gnn.predict(trained, f"{tmp_path}/{out}", ids=tmp_path / "ids.csv", workers=sum(machines))
    rows = pd.read_parquet(tmp_path / out)
    assert list(rows.id) == list(ids)
    np.testing.assert_allclose(np.stack(rows.scores), np.stack(everything.scores[ids]), atol=1e-5)

import dist_gnn
from tests.prediction.test_explain import recommender  # noqa: F401
from tests.support.service import in_process


def test_a_server_explains_the_best_recommendation(recommender):  # noqa: F811
    run, _ = recommender
    with in_process(run) as client:
        answer = client.post("/explain", json={"ids": [3], "top": 2})
    assert answer.json() == dist_gnn.load(run).explain(3, top=2)

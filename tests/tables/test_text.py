import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.tables.cells import text_model as text_models
from dist_gnn.tables.cells.text import hashed
from tests.support import graphs, stored
from tests.support.runs import matrix, mistake, predicted, train

WORDS = {
    "ant": ["Six legs", "lives in a hill"],
    "bee": ["Makes HONEY!", "flies, and stings"],
    "cat": ["purrs", "猫は魚が好き"],
}


def vectors(*texts):
    return hashed(pa.array(texts, pa.string()), 1024)


def test_a_text_is_its_words_and_trigrams_at_unit_length():
    (vector,) = vectors("cat, cat dog")
    # Each word gives itself and three trigrams: four columns of 2, and four of 1.
    assert_allclose(sorted(vector[vector > 0]), np.repeat([1, 2], 4) / 20**0.5, rtol=1e-6)
    assert not vectors(None, "", " ?! ").any()


def test_letter_case_punctuation_and_unicode_forms_make_no_difference():
    first, *others = vectors("Café Straße", "CAFE\u0301|strasse", "  ｃafé...  STRASSE")
    assert_allclose(others, [first] * 2)


def test_the_hash_stays_as_stored_runs_know_it():
    assert np.flatnonzero(vectors("graph")).tolist() == [117, 144, 587, 718, 839, 946]


@pytest.fixture(scope="module")
def described():
    tables = graphs.awkward()
    texts = [None if row == 7 else WORDS[label][row % 2] for row, label in enumerate(tables.nodes.label)]
    return graphs.Tables(tables.nodes.drop(columns="features").assign(about=texts), tables.edges)


@pytest.mark.parametrize("embeds", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_text_is_learned_from_and_new_rows_arrive_raw(described, request, tmp_path, embeds):
    options = {"text": "about", "text_model": request.getfixturevalue("text_model") if embeds else None}
    rest, new = described.without(described.nodes.id[[2, 7, 8]])
    result = train(
        rest.store(tmp_path / "rest", **options).path,
        tmp_path / "run",
        {"train.epochs": 40, "model.dropout": 0},
    )
    assert result["val"] == 1
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=new.nodes, edges=new.edges)
    whole = described.store(tmp_path / "whole", **options).path
    as_stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=whole)
    assert_allclose(np.stack(as_new.scores), matrix(as_stored, as_new.id), atol=1e-4)


@pytest.mark.slow
def test_a_models_embeddings_are_stored_and_its_revision_is_pinned(described, text_model, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(text_model)
    model.save(str(tmp_path / "model"))
    graph = described.store(tmp_path / "graph", text="about", text_model=str(tmp_path / "model")).path
    vector = stored.nodes(graph).x_about[described.nodes.id[0]]
    assert_allclose(vector, model.encode(described.nodes.about[0]), atol=1e-5)
    train(graph, tmp_path / "run")
    with mistake("about", "model"):
        dist_gnn.load(tmp_path / "run", graph=described.store(tmp_path / "hashed", text="about").path)
    with (tmp_path / "model/config.json").open("a") as config:
        config.write("\n")
    text_models._loaded.cache_clear()  # as in another process
    with mistake("has changed"):
        dist_gnn.load(tmp_path / "run").predict(pd.DataFrame({"id": [-1], "about": ["purrs"]}))
    shutil.rmtree(tmp_path / "model")
    with mistake("Cannot load", tmp_path / "model"):
        dist_gnn.load(tmp_path / "run").predict(pd.DataFrame({"id": [-1], "about": ["purrs"]}))

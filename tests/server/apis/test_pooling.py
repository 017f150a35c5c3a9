import base64

import numpy as np
import openai
import pytest

from tests.support.server import running_server

QUERY = "How many people live in Berlin?"
TEXTS = ["Paris is on the Seine.", "Berlin has 3.5 million inhabitants.", "Berlin has museums."]


@pytest.fixture(scope="module")
def embedder():
    with running_server("sentence-transformers/all-MiniLM-L6-v2", max_num_queued_reqs=8) as running:
        yield running


@pytest.fixture(scope="module")
def reranker():
    with running_server("cross-encoder/ms-marco-MiniLM-L6-v2") as running:
        yield running


def test_the_openai_client_gets_the_floats_in_every_form(embedder):
    floats = embedder.post("/v1/embeddings", input=TEXTS)
    expected = [item["embedding"] for item in floats["data"]]
    ids = [embedder.llm.tokenizer.encode(text) for text in TEXTS]
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none", max_retries=0) as client:
        for given, count in ((TEXTS, 3), (ids, 3), (TEXTS[0], 1), (ids[0], 1)):
            reply = client.embeddings.create(model="tiny", input=given)
            assert [item.embedding for item in reply.data] == expected[:count]
            assert [item.index for item in reply.data] == list(range(count))
            assert reply.usage.prompt_tokens == sum(map(len, ids[:count]))
            assert (reply.model, reply.object) == ("tiny", "list")
        (cut,) = client.embeddings.create(model="tiny", input=TEXTS[0], dimensions=16).data
    assert cut.embedding == pytest.approx(expected[0][:16] / np.linalg.norm(expected[0][:16]))
    (coded,) = embedder.post("/v1/embeddings", input=TEXTS[0], encoding_format="base64")["data"]
    assert np.frombuffer(base64.b64decode(coded["embedding"]), "<f4").tolist() == expected[0]


def test_an_embedding_model_scores_by_cosine(embedder):
    data = embedder.post("/v1/embeddings", input=[QUERY, *TEXTS])["data"]
    query, *texts = (np.array(item["embedding"]) for item in data)
    reply = embedder.post("/v1/score", queries=QUERY, documents=TEXTS)
    expected = [query @ text for text in texts]
    assert [item["score"] for item in reply["data"]] == pytest.approx(expected, abs=1e-6)


def test_every_spelling_of_a_score_request_agrees(reranker):
    expected = reranker.post("/v1/score", queries=QUERY, documents=TEXTS)["data"]
    assert [(item["object"], item["index"]) for item in expected] == [
        ("score", i) for i in range(3)
    ]
    for body in (
        {"text_1": QUERY, "text_2": TEXTS},
        {"data_1": [QUERY] * 3, "data_2": TEXTS, "model": None, "text_1": None},
        {"queries": [QUERY], "items": TEXTS},
    ):
        assert reranker.post("/score", **body)["data"] == expected


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_sorts_the_scores(reranker, path):
    scored = reranker.post("/v1/score", queries=QUERY, documents=TEXTS)
    reply = reranker.post(path, query=QUERY, documents=TEXTS)
    assert reply["usage"] == scored["usage"]
    assert reply["results"] == [
        {"index": i, "relevance_score": scored["data"][i]["score"], "document": {"text": TEXTS[i]}}
        for i in (1, 2, 0)
    ]
    objects = [{"text": text} for text in TEXTS]
    best = reranker.post(path, query=QUERY, documents=objects, top_n=1, return_documents=False)
    assert best["results"] == [{"index": 1, "relevance_score": scored["data"][1]["score"]}]


def test_a_long_input_is_cut_only_on_request(embedder):
    error = embedder.refusal("/v1/embeddings", input=["a", "word " * 300])
    assert error["param"] == "input"
    assert "input 1: the model's maximum context length is 256 tokens" in error["message"]
    reply = embedder.post("/v1/embeddings", input="word " * 300, truncate_prompt_tokens=-1)
    assert reply["usage"]["total_tokens"] == 256


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": [10**6]}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 9}, None),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "priority"),
        ("/v1/score", {"documents": "a"}, "queries"),
        ("/v1/score", {"text_1": "a", "text_2": []}, "text_2"),
        ("/v1/score", {"text_1": "word " * 300, "text_2": "a"}, "text_1"),
        ("/v1/score", {"queries": ["a", "b"], "documents": "c"}, None),
        ("/v1/rerank", {"query": "a", "documents": ["word " * 300]}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        (
            "/v1/rerank",
            {"query": "a", "documents": "b", "max_tokens_per_doc": 9},
            "max_tokens_per_doc",
        ),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
        ("/v1/responses", {"input": "a"}, "model"),
    ],
)
def test_a_refusal_names_its_field(embedder, path, body, param):
    assert embedder.refusal(path, **body)["param"] == param
    assert embedder.llm.num_unfinished == 0


def test_a_model_of_another_kind_says_what_it_does(server, reranker):
    assert "--runner pooling" in server.refusal("/v1/embeddings", input="a")["message"]
    assert "cross-encoder" in reranker.refusal("/v1/embeddings", input="a")["message"]
    assert reranker.refusal("/v1/rerank", 404, model="x", query="a", documents="b")

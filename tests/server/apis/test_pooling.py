import base64
from dataclasses import replace

import numpy as np
import openai
import pytest

from tests.support.server import running_server
from tokenmill.server.apis.pooling.route import _warn_of_token_ids

QUERY = "How many people live in Berlin?"
TEXTS = ["Paris is on the Seine.", "Berlin has 3.5 million inhabitants.", "Berlin has museums."]


@pytest.fixture(scope="module")
def embedder():
    with running_server("sentence-transformers/all-MiniLM-L6-v2", max_num_queued_reqs=8) as running:
        yield running


@pytest.fixture(scope="module")
def reranker():
    with running_server("cross-encoder/ms-marco-MiniLM-L6-v2", {"auto_truncate": True}) as running:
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


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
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


def test_coheres_route_scores_from_0_to_1(reranker, embedder):
    def scores(server, path, documents=TEXTS, **more):
        results = server.post(path, query=QUERY, documents=documents, **more)["results"]
        return np.array([result["relevance_score"] for result in results])

    logits = scores(reranker, "/v1/rerank")
    assert logits.min() < 0 < 1 < logits.max()
    assert scores(reranker, "/v2/rerank") == pytest.approx(1 / (1 + np.exp(-logits)))
    assert scores(reranker, "/v2/rerank", use_activation=False).tolist() == logits.tolist()
    far = [TEXTS[1], "git rebase failed with a conflict", "Tighten the valve clockwise"]
    cosines = scores(embedder, "/v1/rerank", far)
    assert cosines.min() < 0
    assert scores(embedder, "/v2/rerank", far).tolist() == cosines.clip(0).tolist()


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_queries_and_documents_are_cut_as_asked(request, kind):
    server = request.getfixturevalue(kind)
    limits = {"max_tokens_per_query": 3, "max_tokens_per_doc": 2}
    cut = server.post("/v1/score", queries=QUERY, documents=TEXTS[:2], **limits)
    short = server.post(
        "/v1/score", queries="How many people", documents=["Paris is", "Berlin has"]
    )
    assert (cut["data"], cut["usage"]) == (short["data"], short["usage"])


def test_a_limit_beyond_the_model_cuts_a_document_to_what_fits(embedder):
    reply = embedder.post("/v2/rerank", query="a", documents="word " * 300, max_tokens_per_doc=4096)
    assert reply["usage"]["total_tokens"] == 3 + 256


def test_a_chunk_of_llamaindexs_default_size_is_cut_under_auto_truncate(reranker):
    body = {"model": "tiny", "query": QUERY, "documents": ["word " * 1024], "top_n": 2}
    assert reranker.post("/v1/rerank", **body)["usage"]["total_tokens"] == 512


def test_token_ids_as_langchain_sends_them_name_its_switch(embedder, caplog):
    _warn_of_token_ids.cache_clear()
    caplog.set_level("WARNING")  # The access log may be on.
    body = {"model": "tiny", "encoding_format": "base64"}
    embedder.post("/v1/embeddings", input=["A mill."], **body)
    assert not caplog.messages
    error = embedder.refusal("/v1/embeddings", input=[[32, 3739], [791, 99999]], **body)
    assert "99999" in error["message"]
    for _ in range(2):
        embedder.post("/v1/embeddings", input=[[32, 3739]], **body)
    (warning,) = caplog.messages
    assert all("check_embedding_ctx_length=False" in text for text in (warning, error["message"]))


def test_a_long_input_is_cut_only_on_request(embedder):
    error = embedder.refusal("/v1/embeddings", input=["a", "word " * 300])
    assert error["param"] == "input"
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 256 tokens")
    assert "(input 1)" in error["message"]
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
        ("/v1/rerank", {"query": "a", "documents": "b", "instruct": "Rank"}, "instruct"),
        ("/v1/score", {"query": "a", "items": "b", "label_token_ids": [5]}, "label_token_ids"),
        ("/v1/embeddings", {"input": "a", "padding": "max_length"}, "padding"),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
        ("/v1/responses", {"input": "a"}, "model"),
    ],
)
def test_a_refusal_names_its_field(embedder, path, body, param):
    assert embedder.refusal(path, **body)["param"] == param
    assert embedder.llm.num_unfinished == 0


def test_a_field_of_another_route_changes_nothing(embedder):
    idle = {"temperature": 0, "task": "retrieval.query", "add_generation_prompt": True}
    plain = embedder.post("/v1/embeddings", input="a")
    assert embedder.post("/v1/embeddings", input="a", **idle)["data"] == plain["data"]
    assert embedder.post("/v1/rerank", query="a", documents="b", embed_dtype="float16", **idle)


def test_a_query_counts_for_each_of_its_documents(reranker, monkeypatch):
    monkeypatch.setattr(reranker.llm, "args", replace(reranker.llm.args, max_request_tokens=100))
    query = "word " * 40
    assert len(reranker.post("/v1/rerank", query=query, documents=["a", "b"])["results"]) == 2
    error = reranker.refusal("/v1/rerank", query=query, documents=["a"] * 9)
    assert "more than 132 tokens" in error["message"]


def test_a_model_of_another_kind_says_what_it_does(server, reranker):
    assert "--runner pooling" in server.refusal("/v1/embeddings", input="a")["message"]
    assert "cross-encoder" in reranker.refusal("/v1/embeddings", input="a")["message"]
    assert reranker.refusal("/v1/rerank", 404, model="x", query="a", documents="b")

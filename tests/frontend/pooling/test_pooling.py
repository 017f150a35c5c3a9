"""Embeddings and scores of real models, against sentence-transformers."""

import asyncio

import numpy as np
import pytest

from tokenmill import LLM, AsyncLLM, ChatPrompt, PoolingParams
from tokenmill.errors import EngineStoppedError, InvalidRequestError, OverloadedError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Berlin is well known for its museums.",
    "  Größe, naïveté, 東京 and 🦩\r\n",
    "",
    "a",
    "The mill stood by the river, and its wheel turned all night. " * 5,
]
LONG = "The city grew along the Spree, and many came to live there. " * 50


@pytest.fixture(scope="module")
def embedder():
    with LLM(MINILM, num_threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker():
    with LLM(RERANKER, num_threads=1) as llm:
        yield llm


def vectors(outputs):
    return np.array([output.outputs.embedding for output in outputs])


def scores(outputs):
    return [output.outputs.score for output in outputs]


def test_embeddings_match_sentence_transformers(embedder):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(MINILM, device="cpu")
    expected = reference.encode([*TEXTS, LONG])
    ours = vectors(embedder.embed([*TEXTS, LONG], truncate_prompt_tokens=-1))
    assert np.abs(ours - expected).max() < 1e-3
    cosines = scores(embedder.score(QUERY, TEXTS))
    assert cosines == pytest.approx(expected[:-1] @ reference.encode(QUERY), abs=1e-3)


def test_scores_match_sentence_transformers(reranker):
    from sentence_transformers import CrossEncoder

    pairs = [*((QUERY, text) for text in TEXTS), (QUERY, LONG)]
    expected = CrossEncoder(RERANKER, device="cpu").predict(pairs)
    ours = scores(reranker.score(*zip(*pairs, strict=True), truncate_prompt_tokens=-1))
    assert ours == pytest.approx(expected, abs=0.005)
    activated = reranker.score(QUERY, TEXTS[:2], pooling_params=PoolingParams(use_activation=True))
    assert scores(activated) == pytest.approx(1 / (1 + np.exp(-np.array(ours[:2]))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_other_encoders_match_sentence_transformers(model):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(model, device="cpu").encode([*TEXTS, LONG])
    with LLM(model, runner="pooling", num_threads=1) as llm:
        ours = vectors(llm.embed([*TEXTS, LONG], truncate_prompt_tokens=-1))
    errors = np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.005


def test_bits_do_not_depend_on_the_batch(embedder, reranker):
    together = [output.outputs for output in embedder.embed(TEXTS)]
    assert [embedder.embed(text)[0].outputs for text in TEXTS] == together
    for llm in (embedder, reranker):
        assert [llm.score(QUERY, text)[0].outputs.score for text in TEXTS] == scores(
            llm.score([QUERY] * len(TEXTS), TEXTS[::-1])
        )[::-1]


def test_every_form_of_prompt_gives_the_same_vector(embedder):
    (expected,) = embedder.embed(QUERY)
    ids = embedder.get_tokenizer().encode(QUERY)
    assert expected.prompt_token_ids == ids
    assert (expected.finished, expected.outputs.hidden_size) == (True, 384)
    outputs = embedder.embed([{"prompt": QUERY}, ids, {"prompt_token_ids": np.array(ids)}])
    assert [output.outputs for output in outputs] == [expected.outputs] * 3
    assert embedder.embed([]) == embedder.score(QUERY, []) == []


def test_dimensions_are_cut_before_normalizing(embedder):
    settings = [{"normalize": False}, {"use_activation": False, "dimensions": 8}, {"dimensions": 8}]
    outputs = embedder.embed([QUERY] * 3, pooling_params=[PoolingParams(**s) for s in settings])
    raw, cut, unit = (output.outputs.data for output in outputs)
    assert np.linalg.norm(raw) > 2
    assert np.array_equal(cut, raw[:8])
    assert unit == pytest.approx(cut / np.linalg.norm(cut))


@pytest.mark.parametrize(
    "options",
    [
        {"truncate_prompt_tokens": 5},
        {"pooling_params": PoolingParams(truncate_prompt_tokens=5)},
        {"tokenization_kwargs": {"truncate_prompt_tokens": 5}},
        {"tokenization_kwargs": {"truncation": True, "max_length": 5}},
    ],
)
def test_truncation_keeps_the_start_and_the_special_tokens(embedder, options):
    (output,) = embedder.embed(LONG, **options)
    assert output.prompt_token_ids == embedder.get_tokenizer().encode("The city grew")


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda e, r: e.embed([QUERY, LONG]), r"256 tokens, but the input has 752.*input 1\)"),
        (lambda e, r: r.score(QUERY, LONG), "512 tokens.*truncate_prompt_tokens"),
        (lambda e, r: e.embed([[5] * 257]), "has 257 tokens"),
        (lambda e, r: e.embed([[]]), "empty"),
        (lambda e, r: e.embed([[10**6]]), "token id 1000000"),
        (lambda e, r: e.embed(["a", "\ud800"]), "input 1: .*surrogate"),
        (lambda e, r: e.embed([None]), "a prompt is a string"),
        (lambda e, r: e.embed("a", truncate_prompt_tokens=2), "room beside the 2 special"),
        (lambda e, r: e.embed("a", truncate_prompt_tokens=0), "must be positive"),
        (lambda e, r: e.embed("a", tokenization_kwargs={"padding": True}), "padding"),
        (lambda e, r: e.embed("a", pooling_params=PoolingParams(dimensions=385)), "has 384"),
        (lambda e, r: PoolingParams(dimension=3), "did you mean 'dimensions'"),
        (lambda e, r: e.score(["a", "b"], ["c"] * 3), "one for each of the 3 documents, got 2"),
        (lambda e, r: r.score("a", "b", pooling_params=PoolingParams(dimensions=1)), "not apply"),
        (lambda e, r: r.embed("a"), "is a cross-encoder"),
        (lambda e, r: e.generate("a"), "embeds texts, and cannot generate"),
        (lambda e, r: r.chat([{"role": "user", "content": "a"}]), "cannot generate"),
    ],
)
def test_misuse_is_refused(embedder, reranker, call, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        call(embedder, reranker)


def test_a_decoder_pools_only_when_asked_to(llm, tiny_model):
    for call in (lambda: llm.embed("a"), lambda: llm.score("a", "b")):
        with pytest.raises(InvalidRequestError, match="runner='pooling'"):
            call()
    chat = ChatPrompt([{"role": "user", "content": "Hi"}])
    with LLM(tiny_model, runner="pooling", num_threads=1) as pooler:
        (output,) = pooler.embed(chat)
    assert output.prompt_token_ids == llm.generate(chat)[0].prompt_token_ids


def test_async_calls_equal_offline_ones_and_share_the_queue(embedder):
    async def main():
        async with AsyncLLM(MINILM, num_threads=1, max_num_queued_reqs=7) as llm:
            ended = []
            llm.observe(lambda activity: ended.extend(activity.ended))
            first = asyncio.create_task(llm.embed(TEXTS, request_id="first"))
            await asyncio.sleep(0)
            with llm.reserve(1), pytest.raises(OverloadedError):
                await llm.embed(TEXTS)
            assert np.array_equal(vectors(await first), vectors(embedder.embed(TEXTS)))
            assert [(r.request_id, r.finish_reason) for r in ended] == [("first", "stop")] * 6
            assert scores(await llm.score(QUERY, TEXTS)) == scores(embedder.score(QUERY, TEXTS))
            (output,) = [each async for each in llm.encode(QUERY, PoolingParams(), "id")]
            assert (output.request_id, output.outputs) == ("id", embedder.embed(QUERY)[0].outputs)

            assert await llm.embed([]) == []
            with pytest.raises(InvalidRequestError, match="8 sequences"):
                await llm.embed(["a"] * 8)
            with pytest.raises(InvalidRequestError, match="cannot generate"):
                await llm.prepare("a")
            doomed = asyncio.create_task(llm.embed(TEXTS, request_id="doomed"))
            await asyncio.sleep(0)
            await llm.abort("doomed")
            with pytest.raises(EngineStoppedError, match="aborted"):
                await doomed
            assert llm.num_unfinished == 0

    asyncio.run(main())

"""Labels, tasks and `pooler_config`, through Python and HTTP, on generated checkpoints."""

import asyncio
import base64
import json

import numpy as np
import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from tests.support.families import CONFIGS, ENCODER_CONFIGS, PROMPT, open_llm, random_network, save
from tests.support.server import running_server
from tokenmill import AsyncLLM, PoolerConfig, PoolingParams
from tokenmill.cli.main import main
from tokenmill.errors import ConfigError, InvalidRequestError
from tokenmill.frontend.pooling import preparation

PROMPTS = [PROMPT[:20], PROMPT[20:23]]
PER_TOKEN = PoolingParams(task="token_embed")
NAMES = ["bad", "fair", "good"]
IDENTITY = "torch.nn.modules.linear.Identity"


def written(folder, kind, case="bert"):
    config = (CONFIGS | ENCODER_CONFIGS)[case] | {"id2label": dict(enumerate(NAMES))}
    network = random_network(config, kind)
    with torch.inference_mode():
        return save(network, folder), [network(torch.tensor([ids]))[0][0] for ids in PROMPTS]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return written(tmp_path_factory.mktemp("texts"), AutoModelForSequenceClassification)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return written(tmp_path_factory.mktemp("tokens"), AutoModelForTokenClassification)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("vectors"), AutoModel)


def softmax(logits):
    return logits.softmax(-1)


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


def assert_close(ours, theirs):
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(our, their, atol=5e-3)


@pytest.mark.parametrize(
    ("keys", "usual", "asked_for"),
    [
        ({}, softmax, softmax),
        ({"problem_type": "single_label_classification"}, softmax, softmax),
        ({"problem_type": "multi_label_classification"}, torch.sigmoid, torch.sigmoid),
        ({"problem_type": "regression"}, torch.clone, torch.sigmoid),
        ({"sentence_transformers": {"activation_fn": IDENTITY}}, torch.clone, softmax),
    ],
)
def test_the_config_chooses_the_activation(classifier, keys, usual, asked_for):
    model, logits = classifier
    with open_llm(model, hf_overrides=keys) as llm:
        for use, activation in ((None, usual), (True, asked_for), (False, torch.clone)):
            outputs = llm.classify(PROMPTS, pooling_params=PoolingParams(use_activation=use))
            assert_close([each.outputs.probs for each in outputs], map(activation, logits))
            assert [each.outputs.label for each in outputs] == [NAMES[x.argmax()] for x in logits]
            assert [each.prompt_token_ids for each in outputs] == PROMPTS


def test_a_decoder_classifies_in_chunks_and_from_the_prefix_cache(tmp_path):
    model, logits = written(tmp_path, AutoModelForSequenceClassification, "llama")
    with open_llm(model, max_num_batched_tokens=16, task="classify") as llm:
        first, again = (llm.classify(PROMPTS[0])[0] for _ in range(2))
    assert_close([first.outputs.probs], [softmax(logits[0])])
    assert (again.outputs, again.outputs.num_classes) == (first.outputs, 3)
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 16)


@pytest.mark.parametrize(
    ("pooler", "expected"),
    [
        ({"task": "token_embed", "use_activation": True}, unit),
        (PoolerConfig(pooling_type="ALL", dimensions=8), lambda x: x[:, :8]),
        ({"pooling_type": "CLS", "normalize": True}, lambda x: unit(x[0])),
        ({"seq_pooling_type": "LAST", "task": "embed"}, lambda x: x[-1]),
    ],
)
def test_pooler_config_overrules_the_files(embedder, pooler, expected):
    model, states = embedder
    with open_llm(model, pooler_config=pooler) as llm:
        assert_close([each.outputs.data for each in llm.encode(PROMPTS)], map(expected, states))


@pytest.mark.parametrize("option", ["pooler_config", "override_pooler_config"])
@pytest.mark.parametrize("use", [False, True])
def test_each_older_name_of_use_activation_is_for_one_kind_of_model(
    embedder, classifier, option, use
):
    given = {option: {"normalize": use, "softmax": not use, "step_tag_id": None}}
    model, states = embedder
    normalizes_by_default = {"gguf_pooling_mode": "mean"}
    with open_llm(model, hf_overrides={} if use else normalizes_by_default, **given) as llm:
        mean = states[0].mean(0)
        assert_close([llm.embed(PROMPTS[0])[0].outputs.data], [unit(mean) if use else mean])
    model, logits = classifier
    with open_llm(model, task="classify", **given) as llm:
        expected = logits[0] if use else softmax(logits[0])
        assert_close([llm.classify(PROMPTS[0])[0].outputs.data], [expected])


def test_a_classifier_can_embed_without_its_head(classifier):
    network = AutoModel.from_pretrained(classifier[0])
    with open_llm(classifier[0], pooler_config={"task": "embed"}) as llm, torch.inference_mode():
        mean = network(torch.tensor(PROMPTS[:1])).last_hidden_state.mean(1)
        assert_close([llm.embed(PROMPTS[0])[0].outputs.embedding], mean)


@pytest.mark.parametrize(
    ("model", "pooler", "complaint"),
    [
        ("embedder", {"task": "classify"}, "has no classification head"),
        ("embedder", {"task": "reward"}, "task must be one of"),
        ("embedder", {"task": "embed", "pooling_type": "ALL"}, "cannot pool with 'ALL'"),
        ("embedder", {"dimensions": 129}, "has 128"),
        ("embedder", {"step_tag_id": 3}, "step_tag_id is refused"),
        ("embedder", {"normalize": False, "use_activation": True}, "disagree"),
        ("classifier", {"dimensions": 2}, "is a classifier"),
        ("tagger", {"task": "classify"}, "classifies tokens"),
        ("tagger", {"pooling_type": "MEAN"}, "classifies tokens"),
    ],
)
def test_an_impossible_pooler_config_is_refused(request, model, pooler, complaint):
    with pytest.raises(ConfigError, match=complaint):
        open_llm(request.getfixturevalue(model)[0], pooler_config=pooler)


@pytest.mark.parametrize(
    ("model", "call", "complaint"),
    [
        ("embedder", lambda llm: llm.classify("a"), "has no labels"),
        ("embedder", lambda llm: llm.encode("a", pooling_task="token_embed"), "--pooler-config"),
        ("embedder", lambda llm: llm.score("a", "b", pooling_params=PER_TOKEN), "--pooler-config"),
        ("embedder", lambda llm: llm.encode("a", pooling_task="plugin"), "must be one of"),
        ("classifier", lambda llm: llm.score("a", "b"), "has 3 labels.*call classify"),
        ("classifier", lambda llm: llm.encode("a", PoolingParams(dimensions=1)), "not apply"),
        ("tagger", lambda llm: llm.classify("a"), "classifies tokens: call encode"),
        ("tagger", lambda llm: llm.score("a", "b"), "classifies tokens: call encode"),
    ],
)
def test_another_task_than_the_models_is_refused(request, model, call, complaint):
    folder, _ = request.getfixturevalue(model)
    with open_llm(folder) as llm, pytest.raises(InvalidRequestError, match=complaint):
        call(llm)


def test_async_calls_equal_offline_ones(tagger):
    async def encode():
        async with AsyncLLM(tagger[0], num_threads=1) as llm:
            params = PoolingParams(task="token_classify")
            return [each.outputs async for each in llm.encode(PROMPTS[0], params, "id")]

    with open_llm(tagger[0]) as llm:
        assert asyncio.run(encode()) == [llm.encode(PROMPTS[0])[0].outputs]


def test_the_classify_route_has_vllms_shape(classifier):
    model, logits = classifier
    with running_server(model) as server:
        reply = server.post("/classify", input=PROMPTS, request_id="mine")
        (raw,) = server.post("/classify", input=PROMPTS[1], use_activation=False)["data"]
        pooled = server.post("/pooling", input=PROMPTS)["data"]
        assert server.refusal("/classify", input=[[5] * 600])["param"] == "input"
        assert "messages" in server.refusal("/classify", input="a", messages=[{}])["message"]
    probs = [item.pop("probs") for item in reply["data"]]
    assert_close(probs, map(softmax, logits))
    assert reply["data"] == [
        {"index": i, "label": NAMES[x.argmax()], "num_classes": 3} for i, x in enumerate(logits)
    ]
    assert (reply["id"], reply["object"]) == ("classify-mine", "list")
    assert reply["usage"]["prompt_tokens"] == 23
    assert_close([raw["probs"]], logits[1:])
    assert [item["data"] for item in pooled] == probs


def test_the_pooling_route_gives_a_row_for_each_token(tagger, monkeypatch):
    model, logits = tagger
    with running_server(model) as server:
        data = server.post("/pooling", input=PROMPTS, task="token_classify")["data"]
        (coded,) = server.post("/pooling", input=PROMPTS[0], encoding_format="base64")["data"]
        assert "--pooler-config" in server.refusal("/pooling", input="a", task="embed")["message"]
        monkeypatch.setattr(preparation, "_MOST_TOKEN_NUMBERS", 68)
        assert "69 numbers" in server.refusal("/pooling", input=PROMPTS)["message"]
    assert [(item["object"], item["index"]) for item in data] == [("pooling", 0), ("pooling", 1)]
    assert_close([item["data"] for item in data], map(softmax, logits))
    rows = np.frombuffer(base64.b64decode(coded["data"]), "<f4").reshape(-1, 3)
    assert rows.tolist() == data[0]["data"]


def test_batch_files_take_both_routes(classifier, tmp_path):
    model, logits = classifier
    lines = [
        json.dumps({"custom_id": url, "method": "POST", "url": url, "body": {"input": PROMPTS}})
        for url in ("/classify", "/pooling")
    ]
    given, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text("\n".join(lines))
    words = f"run-batch -i {given} -o {results} --model {model} --num-threads 1"
    main([*words.split(), "--pooler-config.use_activation", "false"])
    records = map(json.loads, results.read_text().splitlines())
    for record, field in zip(records, ("probs", "data"), strict=True):
        assert_close([item[field] for item in record["response"]["body"]["data"]], logits)
    with pytest.raises(SystemExit):  # Probabilities must not be appended to those logits.
        main(words.split())

"""Each kind of model gets a cache that suits it, and the bits of a server of its own."""

import pytest
from PIL import Image

from tests.support.images import part, user
from tests.support.server import running_server, serving
from tests.support.small_models import write_folder, write_gguf
from tests.support.speech import as_wav, warble, write_whisper
from tokenmill import EngineArgs
from tokenmill.server.options import ServerOptions
from tokenmill.server.pool.entry import PoolEntry
from tokenmill.server.pool.pool import ModelPool

pytestmark = pytest.mark.slow

COMPLETION = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "logprobs": 0}


def same_reply(model, path="/v1/completions", key="choices", body=COMPLETION, **engine_options):
    """Returns the model's card in the pool."""
    with running_server(model, **engine_options) as alone:
        expected = alone.post(path, **body)[key]
    options = ServerOptions(served_model_name=("tiny",))
    entry = PoolEntry(EngineArgs(model, num_threads=1, **engine_options), options)
    with serving(ModelPool([entry], options), options) as pooled:
        assert pooled.post(path, **body)[key] == expected
        return pooled.http.get("/v1/models/tiny").json()


def test_images(tiny_vision_model):
    messages = [user(part(Image.new("RGB", (40, 30), "red")), "What?")]
    body = {"messages": messages, "max_tokens": 2, "temperature": 0, "logprobs": True}
    card = same_reply(tiny_vision_model, "/v1/chat/completions", body=body)
    assert card["input_modalities"] == ["text", "image"]


def test_a_hybrid(tmp_path):
    from tests.support.families import write_family

    write_family(tmp_path, "qwen3-next")
    same_reply(str(tmp_path))


def test_a_gguf_file_with_a_draft_model_in_two_stages(tmp_path):
    write_folder(draft := tmp_path / "draft")
    drafts = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    model = write_gguf(tmp_path / "model.gguf")
    same_reply(model, speculative_config=drafts, pipeline_parallel_size=2)


def test_a_scorer_whose_worker_needs_the_tokenizer(tmp_path):
    write_folder(tmp_path)
    overrides = {
        "architectures": ["LlamaForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "method": "from_2_way_softmax",
    }
    body = {"queries": "a", "documents": ["b", "c"]}
    card = same_reply(str(tmp_path), "/v1/score", "data", body, hf_overrides=overrides)
    assert card["task"] == "score"


def test_the_context_is_what_the_budget_leaves_room_for(tmp_path):
    write_folder(tmp_path, max_position_embeddings=2**20)
    options = ServerOptions(models="file", memory_budget_bytes=200 << 20)
    entry = PoolEntry(EngineArgs(str(tmp_path), num_threads=1), options, pinned=True)
    with serving(pool := ModelPool([entry], options), options) as server:
        (card,) = server.http.get("/v1/models").json()["data"]
        assert pool.listed[0].memory_bytes < 197 << 20
        assert card["max_model_len"] == pytest.approx((4 << 20) / 256, rel=0.02)  # Bytes a token.
        server.refusal("/v1/completions", prompt=[5] * (card["max_model_len"] + 1))


def test_speech_is_picked_by_the_forms_model(tmp_path):
    def transcribe(server):
        fields = {"model": "tiny", "response_format": "verbose_json", "temperature": "0"}
        files = {"file": as_wav(warble(3))}
        response = server.http.post("/v1/audio/transcriptions", data=fields, files=files)
        assert response.status_code == 200, response.text
        return response.json()["segments"]

    with running_server(model := write_whisper(tmp_path)) as alone:
        expected = transcribe(alone)
    entries = [
        PoolEntry(EngineArgs(path, num_threads=1), ServerOptions(served_model_name=(name,)))
        for name, path in (("other", str(tmp_path / "absent")), ("tiny", model))
    ]
    with serving(ModelPool(entries, ServerOptions()), ServerOptions()) as pooled:
        assert transcribe(pooled) == expected != []
        assert pooled.http.get("/v1/models/tiny").json()["task"] == "transcribe"

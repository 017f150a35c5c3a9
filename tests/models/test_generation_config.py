"""What generation_config.json decides, seen in replies."""

import pytest

from tests.support.families import PROMPT, open_llm
from tests.support.server import running_server
from tests.support.small_models import write_folder, write_json
from tokenmill import SamplingParams


@pytest.fixture
def greedy(tmp_path):
    """The reply of the model in `tmp_path` while it has no generation config."""
    write_folder(tmp_path)
    return reply(tmp_path, ignore_eos=True).token_ids


def reply(model, **params):
    with open_llm(model) as llm:
        params = SamplingParams(temperature=0, max_tokens=12, **params)
        return llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize("place", [0, 1])
def test_any_of_several_eos_ids_stops_and_ignore_eos_skips_all(tmp_path, greedy, place):
    ids = [greedy[8]]
    ids.insert(place, greedy[3])
    write_json(tmp_path / "generation_config.json", {"eos_token_id": ids})
    stopped = reply(tmp_path)
    assert (stopped.token_ids, stopped.finish_reason) == (greedy[:4], "stop")
    assert reply(tmp_path, ignore_eos=True).token_ids == greedy


@pytest.mark.parametrize(
    ("file", "operator", "request_", "is_greedy"),
    [
        ({}, None, {}, False),
        ({"temperature": 0}, None, {}, True),
        ({"temperature": 0}, {"temperature": 2}, {}, False),
        ({"temperature": 2}, {"temperature": 0}, {}, True),
        ({"temperature": 2}, {"temperature": 2}, {"temperature": 0}, True),
        ({"top_k": 1}, None, {"top_k": 0}, False),
    ],
)
def test_the_request_beats_the_operator_who_beats_the_file(
    tmp_path, file, operator, request_, is_greedy
):
    write_folder(tmp_path)
    write_json(tmp_path / "generation_config.json", file)
    with running_server(str(tmp_path), override_generation_config=operator) as server:
        body = {"prompt": PROMPT, "seed": 0, "ignore_eos": True}
        greedy = server.post("/v1/completions", **body, temperature=0)["choices"]
        assert (
            server.post("/v1/completions", **body, **request_)["choices"] == greedy
        ) == is_greedy

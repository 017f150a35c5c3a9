import pytest

from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.errors import ConfigError
from tokenmill.frontend.defaults import sampling_defaults, with_chat_template

FILE = {"temperature": 0.6, "top_p": 0.9, "top_k": 20.0, "min_p": None, "do_sample": True}


def defaults(file=FILE, **options):
    return sampling_defaults(EngineArgs("model", **options), file)


def test_the_operator_overrules_the_file_which_overrules_the_api():
    assert defaults() == (SamplingParams(temperature=0.6, top_p=0.9, top_k=20), None)
    assert defaults(generation_config="vllm") == (SamplingParams(), None)
    overridden = defaults(override_generation_config={"temperature": 0, "max_new_tokens": 9})
    assert overridden == (SamplingParams(temperature=0, top_p=0.9, top_k=20, max_tokens=9), 9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_alike_however_they_were_saved(tmp_path, text_assets, encoding):
    config, template = tmp_path / "generation_config.json", tmp_path / "chat.jinja"
    config.write_text('\n{"top_k": 3}\n\n', encoding, newline="\r\n")
    template.write_text("é\n{{ messages }}", encoding, newline="\r\n")
    for path in (config, tmp_path):
        assert defaults(generation_config=str(path)).params == SamplingParams(top_k=3)
    templates = with_chat_template(text_assets, str(template)).chat_templates
    assert templates["default"] == "é\n{{ messages }}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"override_generation_config": {"num_beams": 2}}, "num_beams"),
        ({"override_generation_config": {"top_p": 2}}, "override_generation_config: top_p"),
        ({"generation_config": "no-such-folder"}, "generation_config: .*no-such-folder"),
        ({"chat_template": "no-such.jinja"}, "chat_template: .*no-such.jinja"),
        ({"generation_config": "~no-such-user"}, "generation_config: .*~no-such-user"),
        ({"chat_template": "~no-such-user/a"}, "chat_template: .*~no-such-user/a"),
        ({"chat_template": "{% if %}"}, "chat_template: .*not valid Jinja"),
    ],
)
def test_a_bad_option_is_refused_at_start(tiny_model, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_model, **options)


def test_a_bad_value_in_the_models_file_says_how_to_get_past_it():
    with pytest.raises(ConfigError, match=r"temperature.*generation_config='vllm'"):
        defaults({"temperature": "hot"})


def test_a_call_without_params_uses_the_defaults(tiny_model):
    overrides = {"temperature": 0, "max_new_tokens": 3}
    with LLM(tiny_model, override_generation_config=overrides, chat_template="{{ 'Hi' }}") as llm:
        llm.get_default_sampling_params().max_tokens = 7
        (default,) = llm.chat([{"role": "user", "content": ""}])
        (explicit,) = llm.generate("Hi", SamplingParams(temperature=0, max_tokens=3))
    assert default.outputs == explicit.outputs

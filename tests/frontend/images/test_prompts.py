"""Images in `LLM`'s prompts and chats, against Transformers' processor."""

from types import SimpleNamespace

import numpy as np
import openai
import pytest

from tests.support.images import part, user
from tests.support.server import running_server
from tests.support.vision import SMOLVLM, picture
from tokenmill import LLM, SamplingParams
from tokenmill.errors import ConfigError, InvalidRequestError
from tokenmill.frontend.text.image_places import ImagePlacer
from tokenmill.frontend.text.special_tokens import SpecialTokens
from tokenmill.messages.media import Media
from tokenmill.models.towers.images import ProcessedImage

A, B = picture(), picture(40, 100, seed=1)
PLACEHOLDER = 49190
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
SMALL = {"num_threads": 1, "kv_cache_memory_bytes": 2**24}


@pytest.fixture(scope="module")
def llm(tiny_vision_model):
    with LLM(tiny_vision_model, **SMALL) as llm:
        yield llm


def processor_of(model):
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    settings, _ = Idefics3Processor.get_processor_dict(model)
    return Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(model),
        AutoTokenizer.from_pretrained(model),
        settings["image_seq_len"],
        settings["chat_template"],
    )


def reference_ids(processor, messages):
    """For messages in Transformers' form."""
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True
    )
    return list(inputs["input_ids"][0])


def turns(body):
    return "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


def pil(image):
    return {"type": "image", "image": image}


def result(output):
    return (
        output.prompt_token_ids,
        output.outputs[0].token_ids,
        output.outputs[0].cumulative_logprob,
    )


def chat(llm, messages, params=GREEDY, **options):
    return llm.chat(messages, params, use_tqdm=False, **options)[0]


def generate(llm, prompt, images, params=GREEDY):
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    prompt = {key: prompt, "multi_modal_data": {"image": images}}
    return llm.generate(prompt, params, use_tqdm=False)[0]


def test_a_chat_has_the_ids_of_transformers(llm, tiny_vision_model):
    processor = processor_of(tiny_vision_model)
    answer = user("Blobs.") | {"role": "assistant"}
    for messages in (
        [user(pil(A), "What is this?")],
        [user("Compare ", pil(A), " with", pil(B), pil(A))],
        [user("", pil(A), "one ", "two", "", "three"), user("Yes", "No") | {"role": "assistant"}],
        [user("Draw."), user(pil(B), "Here.") | {"role": "assistant"}, user("Again.")],
        [user("Be", "brief.") | {"role": "system"}, user("No", " image")],
        [user("Be brief.") | {"role": "system"}, user(pil(B)), answer, user("And", pil(A), "?")],
    ):
        assert chat(llm, messages).prompt_token_ids == reference_ids(processor, messages)


def test_every_form_of_a_prompt_gives_the_same_bits(llm):
    output = chat(llm, [user(part(A), "or", part(B))])
    expected, tokenizer = result(output), llm.get_tokenizer()
    text = tokenizer.apply_chat_template(
        [user({"type": "image"}, "or", {"type": "image"})],
        tokenize=False,
        add_generation_prompt=True,
    )
    assert (
        text == output.prompt == "<|im_start|>User:<image>or<image><end_of_utterance>\nAssistant:"
    )
    for prompt in (text, tokenizer.encode(text), output.prompt_token_ids):
        assert result(generate(llm, prompt, [A, np.asarray(B)])) == expected
    assert result(generate(llm, text, np.stack([A, A]))) == result(generate(llm, text, (A, A)))
    swapped = result(generate(llm, "<image>", picture(seed=2))), result(generate(llm, "<image>", A))
    assert swapped[0][0] == swapped[1][0]
    assert swapped[0][2] != swapped[1][2]


@pytest.mark.parametrize(
    ("prompt", "images", "cause"),
    [
        ("No marker", A, "<image> once for each of its 1 images, but has it 0 times"),
        ("<image><image>", [A], "has it 2 times"),
        ([5, PLACEHOLDER], [A, B], "has it 1 times"),
        ([PLACEHOLDER, 5] * 63, A, "a run of 9"),
        ("<image><image>", [A, None], r"multi_modal_data\['image'\]\[1\]: the image is missing"),
    ],
)
def test_markers_must_match_the_images(llm, prompt, images, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        generate(llm, prompt, images)


def test_processor_settings_belong_to_the_engine(llm, tiny_vision_model):
    settings, messages = {"do_image_splitting": False}, [user(part(A))]
    with pytest.raises(InvalidRequestError, match="when loading the model"):
        chat(llm, messages, mm_processor_kwargs=settings)
    with LLM(tiny_vision_model, mm_processor_kwargs=settings, **SMALL) as other:
        output = chat(other, messages, mm_processor_kwargs=settings)
        assert output.prompt_token_ids.count(PLACEHOLDER) == 9
        assert other.fingerprint != llm.fingerprint


def test_vllms_settings_for_video_or_another_family_have_no_effect(
    tiny_model, tiny_vision_model, caplog
):
    settings = {
        "do_image_splitting": True,
        "images_kwargs": {"do_image_splitting": False},
        "max_image_size": {"longest_edge": 48},
        "size": None,
        "fps": 1,
        "max_pixels": 9,
    }
    options = {
        "mm_processor_kwargs": settings,
        "limit_mm_per_prompt": {"image": {"count": np.int64(2), "width": 512}, "video": 0},
        "allowed_local_media_path": "",
        "media_io_kwargs": {"image": {"rgba_background_color": [255] * 3}, "video": {"fps": 1}},
    }
    with LLM(tiny_vision_model, **options, **SMALL) as llm:
        output = chat(llm, [user(part(A))], mm_processor_kwargs={"fps": 2})
    assert output.prompt_token_ids.count(PLACEHOLDER) == 9
    assert caplog.text.count("'max_pixels'") == caplog.text.count("depends on fps") == 1
    with LLM(tiny_model, **options, **SMALL) as llm:
        assert chat(llm, [user("Hello")], mm_processor_kwargs={"size": 1}).outputs[0].token_ids


def test_a_bad_source_is_refused_before_the_weights_load(tiny_vision_model, tmp_path, monkeypatch):
    monkeypatch.delattr("tokenmill.engine.startup.load_inline")
    for options in (
        {"allowed_media_domains": ["a,b"]},
        {"allowed_local_media_path": tmp_path / "a"},
    ):
        with pytest.raises(ConfigError, match=next(iter(options))):
            LLM(tiny_vision_model, **options, **SMALL)


def test_without_a_tokenizer_ids_must_have_their_placeholders(llm, tiny_vision_model):
    expected = generate(llm, "<image>", A)
    with LLM(tiny_vision_model, skip_tokenizer_init=True, **SMALL) as bare:
        assert result(generate(bare, expected.prompt_token_ids, A)) == result(expected)
        with pytest.raises(InvalidRequestError, match=r"has 1 placeholder tokens .* take 63"):
            generate(bare, [5, PLACEHOLDER], A)


def test_text_that_spells_an_image_stays_text(llm):
    tools = [{"type": "function", "function": {"name": "f", "description": "Reads <image> tags"}}]
    call = {"id": "1", "function": {"name": "f", "arguments": '{"tag": "\\u003cimage>"}'}}
    messages = [
        {"role": "system", "content": "SVG has <image>."},
        user("Is <image> in", part(A), "<image>?"),
        {"role": "assistant", "content": "<image>", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "<image>"},
    ]
    ids = chat(llm, messages, tools=tools, tool_choice="auto").prompt_token_ids
    assert ids.count(PLACEHOLDER) == 63
    text = llm.tokenizer.decode([id_ for id_ in ids if id_ != PLACEHOLDER])
    assert text.count("<image>") == 7
    assert PLACEHOLDER not in chat(llm, messages[:1]).prompt_token_ids


TRIMS = (
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text | trim }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("body", "tools", "expected"),
    [
        (TRIMS, None, "ab"),
        ("{{ m.content[0].text }}", None, "a \nb"),
        ("{{ m.content }}", None, "a \nb"),
        ("{{ m.content | tojson }}", None, "a \nb"),
        ("{% if tools %}{{ m.content + '' }}{% else %}" + TRIMS + "{% endif %}", [{}], "a \nb"),
    ],
)
def test_a_template_joins_text_parts_unless_it_would_spoil_them(llm, body, tools, expected):
    template = turns("{% if m.content is string %}{{ m.content }}{% else %}" + body + "{% endif %}")
    for role in ("system", "user", "assistant", "tool"):
        messages = [user("a ", "b") | {"role": role}]
        options = {"chat_template": template, "tools": tools, "tokenize": False}
        assert llm.tokenizer.apply_chat_template(messages, **options) == f"[{role}]{expected}"


def test_a_token_that_is_spelt_across_parts_stays_text(llm):
    template = "{% for m in messages %}" + TRIMS + "<end_of_utterance>{% endfor %}"
    messages = [user("<", "ima ", "", " ge>", "<end_of_", "utterance>")]
    output = chat(llm, messages, chat_template=template)
    assert output.prompt == "<image><end_of_utterance><end_of_utterance>"
    assert PLACEHOLDER not in output.prompt_token_ids
    assert output.prompt_token_ids.count(output.prompt_token_ids[-1]) == 1


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_drops_an_image_whole(llm, side):
    words = llm.tokenizer.encode(" one two three")
    images = [generate(llm, "<image>", image).prompt_token_ids for image in (A, B)]
    segments = [words, images[0], words, images[1], words]
    if side == "left":
        segments, images = segments[::-1], images[::-1]
    near, far = map(len, images)
    for count, kept in [
        (4, 1),
        (near + 2, 1),
        (near + 3, 2),
        (near + far + 5, 3),
        (near + far + 6, 4),
    ]:
        params = GREEDY.clone()
        params.truncate_prompt_tokens, params.truncation_side = count, side
        output = generate(llm, " one two three<image>" * 2 + " one two three", [A, B], params)
        step = 1 if side == "right" else -1
        ids = [id_ for segment in segments[:kept][::step] for id_ in segment]
        left = [A, B][::step][: kept // 2][::step]
        assert result(output) == result(generate(llm, ids, left))


def test_truncation_keeps_the_tokens_that_a_tokenizer_adds(llm):
    processor = SimpleNamespace(marker="<image>", placeholder_id=PLACEHOLDER)
    placer, media = ImagePlacer(llm.tokenizer, processor), Media(b"", 2, 2)
    image, added = ProcessedImage("<image>" * 2, [media]), SpecialTokens([1], [], [2], None)
    ids = [1, PLACEHOLDER, PLACEHOLDER, 7, PLACEHOLDER, PLACEHOLDER, 2]
    placed = placer.place(ids, [image] * 2, "prompt")
    assert placer.cut(ids, placed, 6, added, keep_start=False) == ([1, *ids[3:]], [(2, media)])
    assert placer.cut(ids, placed, 6, added, keep_start=True) == ([*ids[:4], 2], [(1, media)])


def test_ids_are_filled_as_their_text_would_be(llm):
    """With line breaks around each image, as Gemma 3 has them."""
    processor = SimpleNamespace(marker="<global-img>", placeholder_id=PLACEHOLDER)
    image = ProcessedImage("\n\n<global-img><image><image>\n\n", [Media(b"", 2, 2)])
    text, encode = "<|im_start|>\n<global-img><global-img>\n<|im_end|>", llm.tokenizer.encode
    filled = ImagePlacer(llm.tokenizer, processor).fill_ids(encode(text), [image] * 2)
    assert filled == encode(text.replace(processor.marker, image.text))
    assert len(filled) < len(encode(text)) + 2 * (len(encode(image.text)) - 1)


def test_every_choice_and_beam_sees_the_image(llm):
    expected = result(generate(llm, "<image>", A, SamplingParams(temperature=0, max_tokens=3)))[1]
    beam = SamplingParams(use_beam_search=True, n=1, max_tokens=3)
    assert result(generate(llm, "<image>", A, beam))[1] == expected
    several = generate(llm, "<image>", A, SamplingParams(top_k=1, n=2, max_tokens=3))
    assert [each.token_ids for each in several.outputs] == [expected] * 2
    assert result(generate(llm, several.prompt_token_ids, []))[1] != expected


def test_a_model_without_a_tower_says_so(tiny_model, tiny_vision_model):
    for model, options, cause in [
        (tiny_model, {}, "reads only text"),
        (tiny_vision_model, {"language_model_only": True}, "language_model_only"),
        (tiny_vision_model, {"limit_mm_per_prompt": {"image": 0}}, "limit_mm_per_prompt"),
    ]:
        with LLM(model, **options, **SMALL) as llm:
            assert not llm.takes_images
            with pytest.raises(InvalidRequestError, match=rf"content\[1\]: .*{cause}"):
                chat(llm, [user("See", pil(A))])
            with pytest.raises(InvalidRequestError, match=cause):
                generate(llm, "<image>", A)


PARTS = "{% for p in m.content %}{{ '(<image>)' if p.type == 'image' else p.text }}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
TOOLS = "{# tool_calls #}{{ tools and '' or '' }}"
TEXTS = "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
TEMPLATES = {
    # Qwen3-VL
    "shows every image": (TOOLS + turns(EITHER), "[user]a(<image>)[assistant]b[tool]c(<image>)d"),
    # SmolVLM2
    "takes only lists": (TOOLS + turns(PARTS), "[user]a(<image>)[assistant]b[tool]c(<image>)d"),
    # Gemma 4
    "shows only the text of a result": (
        TOOLS + turns("{% if m.role == 'tool' %}" + TEXTS + "{% else %}" + EITHER + "{% endif %}"),
        "[user]a(<image>)[assistant]b[tool]c<image>d",
    ),
    # Gemma 3
    "has no role for a result": (
        TOOLS + turns("{{ raise_exception('no') if m.role == 'tool' }}" + EITHER),
        "[user]a(<image>)[assistant]b[user]<tool_response>\nc(<image>)d\n</tool_response>",
    ),
    "takes only strings": (
        turns("{{ m.content + '' }}"),
        "[user]a<image>[assistant]b[tool]c<image>d",
    ),
    "puts messages in another order": (
        turns("{{ m.content + '' }}").replace("messages", "messages[::-1]"),
        "[tool]c<image>d[assistant]b[user]a<image>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_template_shows_each_image_in_its_place(llm, name):
    template, expected = TEMPLATES[name]
    messages = [
        user("a", part(A)),
        {"role": "assistant", "content": "b"},
        user("c", part(B), "d") | {"role": "tool"},
    ]
    output = chat(llm, messages, chat_template=template)
    assert output.prompt == expected
    assert result(output) == result(generate(llm, expected, [B, A] if "order" in name else [A, B]))


@pytest.mark.slow
def test_the_trained_model_reads_the_ids_of_transformers_and_sees_the_image():
    from PIL import Image

    processor, question = processor_of(SMOLVLM), "What colour is this? Answer with one word."
    red = Image.new("RGB", (900, 200), "red")
    expected = reference_ids(processor, [user(pil(red), question)])
    options = {"max_model_len": 2048, "kv_cache_memory_bytes": 2**27, "num_threads": 1}
    with LLM(SMOLVLM, **options) as llm:
        output = chat(llm, [user({"type": "image_pil", "image_pil": red}, question)])
    assert output.prompt_token_ids == expected
    assert "red" in output.outputs[0].text.lower()

    with (
        running_server(SMOLVLM, **options) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        reply = client.chat.completions.create(
            model="tiny",
            messages=[user(part(red), question)],
            temperature=0,
            max_tokens=3,
            extra_body={"return_token_ids": True},
        )
        several = [user("First", pil(A), "and then", pil(B), "?")]
        tokens = server.post(
            "/tokenize", messages=[user("First", part(A), "and then", part(B), "?")]
        )
    assert reply.prompt_token_ids == expected
    assert reply.choices[0].token_ids == list(output.outputs[0].token_ids)
    assert tokens["tokens"] == reference_ids(processor, several)

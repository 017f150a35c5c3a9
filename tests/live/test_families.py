"""A trainer's own parameters, in each family, whatever Transformers renames or fuses in memory."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_model

from tests.support import gemma_vision, qwen_vl
from tests.support.connectors import transfer_config
from tests.support.draft_heads import Eagle3, Mtp
from tests.support.families import CONFIGS, ENCODER_CONFIGS, random_network, save
from tests.support.live import PROMPT, bits, fresh, open_llm, run
from tests.support.models import llama_tensors
from tests.support.packing import write_quantized
from tests.support.small_models import CONFIG, gguf_tensors, write_gguf
from tests.support.speech import as_wav, warble, write_whisper
from tokenmill import TranscriptionParams
from tokenmill.engine.journal import Journal, replay
from tokenmill.errors import CheckpointError, EnginePausedError
from tokenmill.frontend.live.arrays import host_arrays

QUICK = {"mixtral", "gpt2", "gpt-oss", "granite4-h"}


def train(network):
    for weight in network.parameters():
        weight.data = weight.data.flip(-1).contiguous()
    return network


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c in QUICK else pytest.mark.slow) for c in CONFIGS]
)
def test_named_parameters_bring_a_model_back_from_level_2(tmp_path, case):
    network = random_network(CONFIGS[case])
    old, new = save(network, tmp_path / "old"), save(train(network), tmp_path / "new")
    with open_llm(old, enable_sleep_mode=True) as llm:
        first, expected = bits(llm), fresh(new)
        llm.update_weights(network.state_dict())
        assert bits(llm) == expected != first
        llm.update_weights(old)
        assert bits(llm) == first
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(network.named_parameters())
        assert bits(llm) == expected


def test_a_generator_may_change_the_parameters_that_it_has_yielded(tmp_path):
    network = random_network(CONFIGS["gpt2"])
    old, new = save(network, tmp_path / "old"), save(train(network), tmp_path / "new")
    borrowed = host_arrays(network.named_parameters(), copies=False)
    assert [each.ctypes.data for each in borrowed.values()] == [
        weight.data_ptr() for weight in network.parameters()
    ]

    def merged_for_a_while():
        yield from network.named_parameters()
        for weight in network.parameters():
            weight.data *= 2

    with open_llm(old) as llm:
        llm.update_weights(merged_for_a_while())
        assert bits(llm) == fresh(new)


def test_experts_that_the_checkpoint_stacks_and_the_trainer_does_not(tmp_path):
    network = random_network(CONFIGS["mixtral"]).bfloat16()
    old = save(network, tmp_path / "old", save_original_format=False)
    new = save(train(network), tmp_path / "new")
    with open_llm(old, quantization="int8") as llm:
        assert "model.layers.0.mlp.experts.down_proj" in llm.checkpoint.tensors
        first = bits(llm)
        llm.update_weights(new)
        assert bits(llm) == fresh(new, quantization="int8") != first
        name = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
        with pytest.raises(CheckpointError, match="all of that tensor's experts"):
            llm.update_weights({name: torch.zeros(128, 64)})
        with pytest.raises(CheckpointError, match="cannot be read"):
            llm.update_weights({"lm_head.weight": torch.zeros(320, 128, device="meta")})
        llm.update_weights(train(network).named_parameters())
        assert bits(llm) == first


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("method", ["gptq", "fp8"])
def test_a_quantized_checkpoint_takes_only_its_own_format(pair, tmp_path, method, backend):
    (tmp_path / "0").mkdir(), (tmp_path / "1").mkdir()
    network = random_network(CONFIGS["llama"])
    old, _ = write_quantized(save(network, tmp_path / "old"), tmp_path / "0", method)
    new, floats = write_quantized(save(train(network), tmp_path / "new"), tmp_path / "1", method)
    with open_llm(old, backend=backend, enable_sleep_mode=True) as llm:
        first = bits(llm)
        for weights in (floats, network.named_parameters()):
            with pytest.raises(CheckpointError, match="not quantized as the one that it replaces"):
                llm.update_weights(weights)
        assert bits(llm) == first
        llm.sleep(2)
        llm.update_weights(new)
        llm.wake_up()
        assert bits(llm) == fresh(new, backend=backend) != first


def test_an_encoder(tmp_path):
    network = random_network(ENCODER_CONFIGS["roberta"], transformers.AutoModel)
    old, new = save(network, tmp_path / "old"), save(train(network), tmp_path / "new")
    with open_llm(old) as llm, open_llm(new) as other:
        first, expected = (each.embed(PROMPT)[0].outputs for each in (llm, other))
        llm.update_weights(network.named_parameters())
        (output,) = llm.embed(PROMPT)
        assert output.outputs == expected != first
        assert output.weight_version == "1"


@pytest.mark.slow
@pytest.mark.parametrize("case", qwen_vl.CONFIGS)
def test_a_model_with_a_tower_from_its_published_layout(tmp_path, case):
    tensors = qwen_vl.published_tensors(case)
    new = qwen_vl.write_qwen(tmp_path / "new", case)
    old = qwen_vl.write_qwen(tmp_path / "old", case, {n: t.flip(-1) for n, t in tensors.items()})
    image = {"image": qwen_vl.IMAGES[0]}
    prompt = {"prompt": f"a{qwen_vl.START}{qwen_vl.PAD}{qwen_vl.END}b", "multi_modal_data": image}
    with open_llm(new) as llm:
        expected = run(llm, prompt).outputs
    with open_llm(old, enable_sleep_mode=True) as llm:
        first = run(llm, prompt).outputs
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(qwen_vl.network_of(case).named_parameters())
        assert run(llm, prompt).outputs == expected != first
        llm.update_weights(old)
        assert run(llm, prompt).outputs == first


def test_a_gguf_file(tmp_path):
    old = str(write_gguf(tmp_path / "old.gguf"))
    new = str(write_gguf(tmp_path / "new.gguf", gguf_tensors(llama_tensors(CONFIG, seed=1))))
    with open_llm(old) as llm:
        first = bits(llm)
        llm.update_weights(new)
        assert bits(llm) == fresh(new) != first
        llm.update_weights(llama_tensors(CONFIG))
        assert bits(llm) == first


@pytest.mark.parametrize("case", ["qwen3", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_a_model_that_transformers_runs(tmp_path, case):
    network = random_network(CONFIGS[case])
    old, new = save(network, tmp_path / "old"), save(train(network), tmp_path / "new")
    with open_llm(old, model_impl="transformers", enable_sleep_mode=True) as llm:
        first = bits(llm)
        llm.update_weights(network.state_dict())
        assert bits(llm) == fresh(new, model_impl="transformers") != first
        llm.sleep(2)
        llm.wake_up()
        with pytest.raises(EnginePausedError):
            bits(llm)
        llm.update_weights(old)
        assert bits(llm) == first


@pytest.mark.parametrize("method", ["mtp", "eagle3", "draft_model"])
def test_what_drafts_comes_back_from_level_2_by_itself(tmp_path, method, monkeypatch):
    network = random_network(CONFIGS["qwen3.5" if method == "mtp" else "smollm3"])
    model = save(network, tmp_path / "model")
    config = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        head = Mtp(network).randomize()
        head.add_to(model)
    elif method == "eagle3":
        taps = {"eagle_aux_hidden_state_layer_ids": [1, 2]}
        config["model"] = Eagle3(network, **taps).randomize().save(tmp_path / "head")
    else:
        config["model"] = model
    guesses = []
    for module in ("worker.draft_head", "speculation.draft_model"):
        monkeypatch.setattr(f"tokenmill.{module}.graded", lambda *pair: guesses.append(pair))
    monkeypatch.setattr(
        "tokenmill.speculation.speculator.Speculator._worth_proposing", lambda _, all, *__: [*all]
    )

    def drafted(llm):
        guesses.clear()
        return bits(llm), guesses.copy()

    with open_llm(model, speculative_config=config, enable_sleep_mode=True) as llm:
        first = drafted(llm)
        assert first[1]
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(network.named_parameters())
        assert drafted(llm) == first
        if method == "mtp":
            llm.update_weights({"mtp.fc.weight": -head.fc.weight})
            assert drafted(llm)[1] != first[1]
        llm.update_weights(train(network).named_parameters())
        assert bits(llm) == fresh(save(network, tmp_path / "new"))


@pytest.mark.slow
def test_whisper(tmp_path):
    old = write_whisper(tmp_path / "old")
    network = train(transformers.WhisperForConditionalGeneration.from_pretrained(old))
    new = shutil.copytree(old, tmp_path / "new")
    save_model(network, new / "model.safetensors", {"format": "pt"})
    audio, params = as_wav(warble(1.5)), TranscriptionParams(language="en", temperature=0)
    with open_llm(str(new)) as llm:
        expected = llm.transcribe(audio, params)[0].segments
    with open_llm(old, enable_sleep_mode=True) as llm:
        first = llm.transcribe(audio, params)[0].segments
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(network.state_dict())
        assert llm.transcribe(audio, params)[0].segments == expected != first


@pytest.mark.slow
def test_no_old_state_comes_back_from_a_connector(tmp_path):
    network = random_network(CONFIGS["qwen3.5"])
    old, new = save(network, tmp_path / "old"), save(train(network), tmp_path / "new")
    options = {"kv_transfer_config": transfer_config("disk", path=str(tmp_path / "kv"))}
    with open_llm(old, **options) as llm:
        first = bits(llm)
        llm.update_weights(network.named_parameters())
        assert bits(llm) == fresh(new) != first
    with open_llm(old, **options) as llm:
        output = run(llm)
        assert (output.outputs[0], output.num_cached_tokens) == (first, 32)


@pytest.mark.slow
@pytest.mark.parametrize("case", gemma_vision.CASES)
def test_gemma_with_its_tower(tmp_path, case):
    gemma = gemma_vision.Gemma(case, old := tmp_path / "old")
    train(gemma.network).save_pretrained(new := shutil.copytree(old, tmp_path / "new"))
    prompt = {"prompt": f"a{gemma.marker}b", "multi_modal_data": {"image": qwen_vl.IMAGES[0]}}
    with open_llm(str(new)) as llm:
        expected = run(llm, prompt).outputs
    with open_llm(str(old), enable_sleep_mode=True) as llm:
        first = run(llm, prompt).outputs
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(gemma.network.named_parameters())
        assert run(llm, prompt).outputs == expected != first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changed"),
    [("gemma3", "multi_modal_projector"), ("E2B", "put_max"), ("31B", "std_scale")],
)
def test_an_update_of_gemmas_tower_alone_reaches_a_cached_image(tmp_path, case, changed):
    gemma = gemma_vision.Gemma(case, old := tmp_path / "old")
    tensors = {n: t for n, t in gemma.network.state_dict().items() if changed in n}
    for tensor in tensors.values():
        tensor.view(-1)[::2] *= 0.5
    gemma.network.save_pretrained(new := shutil.copytree(old, tmp_path / "new"))
    prompt = {"prompt": f"a{gemma.marker}b", "multi_modal_data": {"image": qwen_vl.IMAGES[0]}}
    with open_llm(str(new)) as llm:
        expected = run(llm, prompt).outputs
    with open_llm(str(old)) as llm:
        first = run(llm, prompt).outputs
        llm.update_weights(tensors)
        assert run(llm, prompt).outputs == expected != first


@pytest.mark.parametrize("first", ["checkpoint", "tensors"])
def test_a_replica_that_restarts_gets_the_buffers_of_an_earlier_update(tmp_path, first):
    network = random_network(CONFIGS["deepseek-v3"])
    old = save(network, tmp_path / "old")
    for name, buffer in train(network).named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.linspace(-9, 9, len(buffer)))
    new, journal = save(network, tmp_path / "new"), Journal()
    with open_llm(old, enable_sleep_mode=True) as llm, open_llm(old) as restarted:
        control = llm._router.engine.control
        llm._router.engine.control = lambda message: (journal.record(message), control(message))
        llm.update_weights(new if first == "checkpoint" else network.state_dict())
        llm.sleep(2)
        llm.wake_up()
        for each in (llm, restarted):
            each.update_weights(network.named_parameters())
        assert bits(restarted) != bits(llm) == fresh(new)
        replay(journal.messages(), restarted._router.engine)
        assert bits(restarted) == bits(llm)


def beyond_16_bits(network):
    for weight in network.parameters():
        weight.data *= 1.001
    return network


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"data_parallel_size": 2}, marks=pytest.mark.slow)]
)
def test_a_router_is_never_rounded_to_the_first_checkpoints_type(tmp_path, options):
    network, options = random_network(CONFIGS["mixtral"]), options | {"dtype": "float32"}
    wide = save(beyond_16_bits(network), tmp_path / "wide")
    floats = {name: weight.clone() for name, weight in network.state_dict().items()}
    narrow = save(train(network).bfloat16(), tmp_path / "narrow")
    with open_llm(narrow, **options) as llm:
        first = bits(llm)
        for weights in (floats, wide):
            with pytest.raises(CheckpointError, match=r"gate.weight' is float32.*as bfloat16, or"):
                llm.update_weights(weights)
            assert bits(llm) == first
        routers = {n: w.bfloat16().float() for n, w in floats.items() if n.endswith(".gate.weight")}
        llm.update_weights(floats | routers)
        network.float().load_state_dict(floats | routers)
        assert bits(llm) == fresh(save(network, tmp_path / "mixed"), dtype="float32") != first
    with open_llm(wide, **options) as llm:
        llm.update_weights(narrow)
        assert bits(llm) == first


def test_a_matrix_whose_encoding_follows_its_type_as_on_arm(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.backends.cpu.formats._multiplies_words_fast", lambda _: False)
    network = random_network(CONFIGS["llama"])
    wide = save(beyond_16_bits(network), tmp_path / "wide")
    narrow = save(network.bfloat16(), tmp_path / "narrow")
    with open_llm(narrow) as llm, pytest.raises(CheckpointError, match="or set dtype"):
        llm.update_weights(wide)
    with open_llm(narrow, dtype="float16") as llm:
        llm.update_weights(wide)
        assert bits(llm) == fresh(wide, dtype="float16")

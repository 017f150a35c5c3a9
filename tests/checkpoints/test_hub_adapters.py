from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA
from tokenmill import LLM, LoRARequest, SamplingParams


def test_an_adapter_on_a_hub_runs_as_its_folder_does(tiny_model, hub):
    folder = write_adapter(hub.root / "main", llama_modules(TINY_LLAMA))
    (hub.root / "main" / "training_args.bin").write_bytes(b"unwanted")
    adapters = [LoRARequest("a", 1, "owner/model"), LoRARequest("b", 2, folder), None]
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    with LLM(tiny_model, enable_lora=True, num_threads=1) as llm:
        fetched, local, base = llm.generate(["The mill"] * 3, params, lora_request=adapters)
        assert fetched.outputs == local.outputs != base.outputs
        assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors"]
        hub.requests.clear()
        llm.generate("The mill", params, lora_request=adapters[0])
    assert hub.requests == []

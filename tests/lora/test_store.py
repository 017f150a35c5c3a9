import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA
from tokenmill.config.sections import AdapterLimits, ModelConfig
from tokenmill.errors import InvalidRequestError
from tokenmill.lora import store as store_module
from tokenmill.lora.request import LoRARequest
from tokenmill.lora.store import AdapterStore

MODULES = llama_modules(TINY_LLAMA)
MODEL = ModelConfig("m", 100, 100, linear_modules=MODULES)


@pytest.fixture
def store():
    return AdapterStore(MODEL, AdapterLimits(num_slots=1, max_rank=8), dict)


@pytest.fixture
def reads(monkeypatch):
    places, open_adapter = [], store_module.open_adapter
    monkeypatch.setattr(
        store_module, "open_adapter", lambda p, hub: places.append(p) or open_adapter(p)
    )
    return places


def settled(folder, seed=0):
    request = LoRARequest("a", 1, write_adapter(folder, MODULES, seed=seed))
    time.sleep(0.03)
    return request


def test_a_burst_reads_an_adapter_once(store, reads, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        adapters = list(pool.map(store.get, [settled(tmp_path)] * 16))
    assert len(reads) == len(set(map(id, adapters))) == 1
    store.get(LoRARequest("a", 1, tmp_path, load_inplace=True))
    assert len(reads) == 2


def test_rewritten_files_take_effect_however_soon(store, tmp_path):
    seen = {store.get(settled(tmp_path))}
    for seed in range(1, 20):
        seen.add(store.get(LoRARequest("a", 1, write_adapter(tmp_path, MODULES, seed=seed))))
    assert len(seen) == 20


def test_a_path_that_leads_elsewhere_takes_effect(store, tmp_path, monkeypatch):
    expected = [store.get(settled(tmp_path / name / "x", i)) for i, name in enumerate("ab")]
    link = tmp_path / "latest"
    for name, adapter in zip("ab", expected, strict=True):
        monkeypatch.chdir(tmp_path / name)
        link.unlink(missing_ok=True)
        link.symlink_to(tmp_path / name / "x")
        assert (
            store.get(LoRARequest("a", 1, "x")) is store.get(LoRARequest("a", 1, link)) is adapter
        )


def test_an_adapter_outlives_its_files(store, tmp_path):
    request = settled(tmp_path / "a")
    adapter = store.get(request)
    shutil.rmtree(tmp_path / "a")
    assert store.get(request) is adapter


def test_it_keeps_only_the_latest_and_one_copy_of_those_in_use(store, tmp_path):
    requests = [settled(tmp_path / str(seed), seed) for seed in range(7)]
    in_use = store.get(requests[0])
    kept = [weakref.ref(store.get(request)) for request in requests[1:]]
    assert [adapter() is not None for adapter in kept] == [False] * 2 + [True] * 4
    assert store.get(requests[0]) is in_use


def test_refusals_name_the_adapter_and_the_way_out(store, tmp_path):
    request = settled(tmp_path)
    with pytest.raises(InvalidRequestError, match="enable_lora"):
        AdapterStore(MODEL, AdapterLimits(), dict).get(request)
    with pytest.raises(InvalidRequestError, match="must be a LoRARequest"):
        store.get(str(tmp_path))
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    for path, complaint in (
        (tmp_path, "adapter_model.bin is "),
        (tmp_path.parent, "not a PEFT adapter"),
        (tmp_path / "adapter_config.json", "folder"),
        (tmp_path / "absent", "not a file or folder"),
        ("/a\0b", "not a file or folder"),
    ):
        with pytest.raises(InvalidRequestError, match=f"'sql' cannot be used.*{complaint}"):
            store.get(LoRARequest("sql", 1, path))


@pytest.mark.parametrize("fields", [("a", "1", "p"), ("a", 1, ""), (None, 1, "p")])
def test_a_malformed_request_is_refused(fields):
    with pytest.raises(InvalidRequestError, match="lora_"):
        LoRARequest(*fields)

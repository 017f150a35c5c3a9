import json
import os

import numpy as np

from tokenmill import LLM, __version__
from tokenmill.cli.main import main


def test_the_report_has_versions_and_devices_and_no_secret(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Some GPU, 81559 MiB, 580.1, 9.0'")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    for name in ("HF_TOKEN", "TOKENMILL_API_KEY", "HF_ENDPOINT", "OTEL_HEADERS", "AWS_SECRET"):
        monkeypatch.setenv(name, "s3cret")
    main(["collect-env"])
    report = " ".join(capsys.readouterr().out.split())
    assert "s3cret" not in report
    for fact in (f"version {__version__}", f"numpy {np.__version__}", "portable", "gpu 0 Some GPU"):
        assert fact in report
    assert "CUDA_VISIBLE_DEVICES 2,3" in report
    assert "HF_TOKEN (set)" in report


def test_a_usage_record_is_written_only_on_request(tiny_model, tmp_path, monkeypatch, caplog):
    def start():
        settings = {"path": str(tmp_path / "s3cret")}
        connector = {"kv_connector": "disk", "kv_connector_extra_config": settings}
        options = {"chat_template": "{{ 's3cret' }}", "kv_transfer_config": connector}
        LLM(tiny_model, num_threads=1, max_num_seqs=3, **options).close()

    path = tmp_path / "usage.jsonl"
    start()
    monkeypatch.setenv("TOKENMILL_USAGE_RECORD", str(path))
    start()
    (record,) = map(json.loads, path.read_text().splitlines())
    assert (record["model"]["type"], record["settings"]["max_num_seqs"]) == ("llama", 3)
    assert record["settings"]["kv_transfer_config"]["kv_connector"] == "disk"
    assert record["machine"]["cores"] == os.cpu_count()
    assert "s3cret" not in path.read_text()
    monkeypatch.setenv("TOKENMILL_USAGE_RECORD", str(tmp_path))
    start()
    assert "Cannot write the usage record" in caplog.text

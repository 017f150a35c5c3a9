import dataclasses
import json
import socket
import subprocess
import sys

import pytest

import tokenmill
from tokenmill.cli.main import main
from tokenmill.config.args import EngineArgs
from tokenmill.server.options import ServerOptions

CONFIG = """\
# A comment
model: org/modèle
revision: 1.10
port: 0
max_model_len: 4K
no-enable-prefix-caching: true
served-model-name: [a, b]
quantization:
override-generation-config:
  temperature: 0.5
"""


@pytest.fixture
def parse(monkeypatch):
    """What `tokenmill serve` would run with."""

    def parse(*argv):
        calls = []
        monkeypatch.setattr(
            "tokenmill.server.process.run.run_server", lambda *args: calls.append(args)
        )
        main(["serve", *argv])
        [(engine, server, *_)] = calls
        return engine, server

    return parse


@pytest.fixture
def fails(capsys):
    """The one line of a command that fails."""

    def fails(*argv):
        with pytest.raises(SystemExit) as caught:
            main(argv)
        [line] = capsys.readouterr().err.splitlines()
        assert caught.value.code in (1, 2)
        return line

    return fails


def test_the_default_address_is_loopback():
    assert (ServerOptions().host, ServerOptions().port) == ("127.0.0.1", 8000)


def test_every_engine_option_is_a_flag(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    main(["serve", "--help"])
    text = capsys.readouterr().out
    for field in dataclasses.fields(EngineArgs):
        assert f"--{field.name.replace('_', '-')} " in text


@pytest.mark.parametrize("columns", ["60", "80"])
def test_help_breaks_no_flag_across_lines(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    main(["serve", "--help"])
    words = capsys.readouterr().out.split()
    for field in (*dataclasses.fields(EngineArgs), *dataclasses.fields(ServerOptions)):
        assert f"--{field.name.replace('_', '-')}" in words


def test_flags_that_ask_for_nothing_are_named_in_one_line(parse, caplog):
    before = "--trust-remote-code m --port 0 --disable-log-requests --enable-chunked-prefill False"
    after = (
        "--swap_space=4 --tokenizer-mode auto --media-io-kwargs.video.fps 2 --no-numa-bind "
        "--cuda-graph-sizes 1 2 --uvicorn-log-level warning "
        '--no-enable-auto-tool-choice --allowed-methods ["*"] -cc.custom_ops+=a,b'
    )
    assert parse(*before.split(), *after.split()) == (EngineArgs("m"), ServerOptions(port=0))
    (line,) = caplog.messages
    for flag in ("trust-remote-code", "disable-log-requests", "swap-space", "numa-bind"):
        assert f"--{flag}" in line
    assert "--compilation-config.custom_ops" in line


def test_flags_that_are_honoured_under_another_name(parse, caplog):
    words = (
        "m --port=0 --task embed --max-model-len auto -q awq_marlin --tensor-parallel 2 -ep "
        "--kv-cache-memory 1G --max-num-batched-tokens None --no-disable-log-stats -O3 "
        '--cudagraph-capture-sizes 1 2 -sc {"method":"ngram"} --spec-tokens 3 '
        "--structured-outputs-config.reasoning_parser qwen3 --device-memory-utilization .5"
    )
    engine, server = parse(*words.split())
    assert engine == EngineArgs(
        "m",
        runner="pooling",
        max_model_len=-1,
        quantization="awq",
        tensor_parallel_size=2,
        enable_expert_parallel=True,
        kv_cache_memory_bytes=2**30,
        compilation_config={"mode": 3, "cudagraph_capture_sizes": [1, 2]},
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
        gpu_memory_utilization=0.5,
    )
    assert server == ServerOptions(port=0, reasoning_parser="qwen3")
    assert caplog.messages == []


def test_a_flag_of_vllms_ends_a_list_of_ours(parse):
    engine, server = parse("--port=0", "--served-model-name", "a", "--block-size", "16", "m")
    assert (engine.model, server.served_model_name) == ("m", ("a",))


def test_a_config_file_follows_the_same_rule(parse, caplog, tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "trust-remote-code: true\nkv-cache-dtype: fp8\ntask: embed\nmax-model-len: auto\n"
        "no-enable-prompt-embeds: true\nmiddleware: []\nroot-path:\n"
    )
    engine, _ = parse("m", "--port=0", "--config", str(path), "--kv-cache-dtype", "auto")
    assert engine == EngineArgs("m", runner="pooling", max_model_len=-1)
    (line,) = caplog.messages
    assert "line 1: trust-remote-code" in line


def test_a_files_unknown_key_and_an_unknown_flag_have_their_own_statuses(tmp_path):
    (path := tmp_path / "config.yaml").write_text("colour: red\n")
    for flags, status in ((["--config", str(path)], "1"), (["--colour", "red"], "2")):
        with pytest.raises(SystemExit, match=status):
            main(["serve", "m", *flags])


def test_a_truth_value_is_never_taken_for_text(parse, tmp_path):
    (path := tmp_path / "config.yaml").write_text("hf-token: true\n")
    flags = "--default-chat-template-kwargs.enable_thinking False --no-enable-prefix=false"
    engine, _ = parse("m", "--port=0", "--config", str(path), *flags.split())
    assert engine == EngineArgs("m", default_chat_template_kwargs={"enable_thinking": False})


def test_one_error_names_all_of_the_command_line_and_the_file(fails, tmp_path):
    (path := tmp_path / "config.yaml").write_text("swap-space: 4\nuds: /a\ncolour: red\n")
    flags = "--quantization quark --frobnicate a b --load-format tensorizer -z --headless"
    line = fails("serve", "m", "--config", str(path), *flags.split())
    for part in (
        "--quantization=quark is refused: load the 16-bit model",
        "--load-format=tensorizer is refused",
        "--headless is refused",
        "line 2: uds is refused",
        "--frobnicate is not an option",
        "-z is not an option",
        "line 3: colour is not an option",
    ):
        assert part in line
    assert "swap-space" not in line


@pytest.mark.parametrize(
    ("text", "size"),
    [("50MB", 50 * 10**6), ("50 mb", 50 * 10**6), ("2Gi", 2**31), ("1.1KiB", 1126), ("9B", 9)],
)
def test_a_size_takes_a_unit(parse, text, size):
    engine, server = parse(
        "m", "--port=0", "--kv-cache-memory-bytes", text, "--max-body-bytes", text
    )
    assert engine.kv_cache_memory_bytes == server.max_body_bytes == size


def test_vllms_spellings(parse):
    engine, server = parse(
        *("--model", "m", "--port=0", "--max_model_len", "2k", "--kv-cache-memory-bytes", "1.5G"),
        *("--no-enable-prefix-caching", "--override-generation-config", '{"top_k": 3}'),
        *("--served-model-name", "a", "b", "--allowed-origins", '["http://a", "http://b"]'),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--seed", "-1"),
    )
    assert engine == EngineArgs(
        "m",
        max_model_len=2000,
        kv_cache_memory_bytes=3 * 2**29,
        enable_prefix_caching=False,
        override_generation_config={"top_k": 3},
        seed=-1,
    )
    assert server == ServerOptions(
        port=0,
        served_model_name=("a", "b"),
        allowed_origins=("http://a", "http://b"),
        tool_call_parser="hermes",
    )


@pytest.mark.parametrize(
    "words",
    ["-O3", "-O 3", "-O.mode=3", "-cc.mode 3", "--compilation-config=3", '-cc {"mode":3}'],
)
def test_the_ways_to_write_a_compilation_mode(parse, words):
    assert parse("m", "--port=0", *words.split())[0].compilation_config == {"mode": 3}


def test_nested_options_as_json_as_keys_and_in_a_file(parse, tmp_path):
    transfer = {"kv_connector": "disk", "kv_connector_extra_config": {"path": "/kv", "size": 2}}
    expected = EngineArgs(
        "m",
        tensor_parallel_size=2,
        pipeline_parallel_size=3,
        data_parallel_size=4,
        compilation_config={"mode": 3},
        speculative_config={"method": "ngram", "num_speculative_tokens": 5},
        kv_transfer_config=transfer,
    )
    engine, _ = parse(
        *("m", "--port=0", "-tp", "2", "-pp=3", "-dp", "4", "-O3"),
        *("--speculative-config.method", "ngram", "--speculative-config.num-speculative-tokens=5"),
        *("--kv-transfer-config", json.dumps(transfer)),
    )
    assert engine == expected
    (path := tmp_path / "config.yaml").write_text(
        "tensor-parallel-size: 2\npipeline_parallel_size: 3\ndata-parallel-size: 4\n"
        "compilation-config: 3\n"
        "speculative-config:\n  method: ngram\n  num_speculative_tokens: 5\n"
        f"kv-transfer-config: '{json.dumps(transfer)}'\n"
    )
    assert parse("m", "--port=0", "--config", str(path))[0] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_however_it_was_saved(parse, tmp_path, encoding, newline):
    (path := tmp_path / "config.yaml").write_text(CONFIG, encoding, newline=newline)
    engine, server = parse("--config", str(path))
    assert engine == EngineArgs(
        "org/modèle",
        revision="1.10",
        max_model_len=4096,
        enable_prefix_caching=False,
        override_generation_config={"temperature": 0.5},
    )
    assert server == ServerOptions(port=0, served_model_name=("a", "b"))


def test_the_command_line_wins_over_the_file(parse, tmp_path):
    (path := tmp_path / "config.yaml").write_text(CONFIG, "utf-8")
    engine, server = parse(
        "m", "--config", str(path), "--enable-prefix-caching", "--served-model-name", "c"
    )
    assert (engine.model, engine.enable_prefix_caching, engine.revision) == ("m", True, "1.10")
    assert server.served_model_name == ("c",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 0\nswap-spice: 4", "line 2: swap-spice is not an option"),
        ("trust-remote-code: maybe", "line 1: trust-remote-code must be true or false"),
        ("block-size: 1\nblock_size: 2", "line 2: block_size is set twice"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: [1, 2]", "takes one value"),
        (r'ssl-certfile: "a\0b"', "line 1: ssl-certfile has a NUL byte"),
        ("seed: many", "line 1: seed must be a whole number"),
        ("enable-prefix-caching: maybe", "true or false"),
        ("dtype: int3", "int3"),
        ("api-key:", "line 1: api-key has no value"),
        ("api-key: []", "line 1: api-key has no value"),
        ("seed: [1", "not valid YAML"),
        ("- seed", "`flag: value`"),
    ],
)
def test_a_bad_config_file_names_the_cause(fails, tmp_path, text, cause):
    (path := tmp_path / "config.yaml").write_text(text)
    assert cause in fails("serve", "m", "--config", str(path))


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["frobnicate"], "frobnicate"),
        (["serve"], "--model"),
        (["serve", "m", "--swap-spice", "4"], "did you mean '--swap-space'?"),
        (["serve", "m", "--swap-space", "--port=0"], "--swap-space needs a value"),
        (["serve", "m", "--trust-remote-code=maybe"], "true or false"),
        (["serve", "m", "--max-num", "4"], "--max-num is not an option"),
        (["serve", "m", "--max-num-seqs", "4MB"], "whole number"),
        (["serve", "m", "--kv-cache-memory-bytes", "4 furlongs"], "a size such as"),
        (["chat", "--seed", "1"], "--seed cannot be set for a running server"),
        (["chat", "--port", "1"], "--port is not an option"),
        (["serve", "m", "--speculative-config", "3"], "JSON object"),
        (["serve", "m", "-cc.mode=3", "-cc.mode.x=1"], "another flag"),
        (["serve", "m", "--max-model-len", "1.5"], "--max-model-len"),
        (["serve", "m", "--max-num-seqs", "0"], "max_num_seqs"),
        (["serve", "m", "--dtype", "int3"], "--dtype"),
        (["serve", "m", "--port", "70000"], "port"),
        (["serve", "m", "--override-generation-config", "hot"], "JSON object"),
        (["serve", "m", "--config", "absent.yaml"], "absent.yaml"),
        (["serve", "m", "--port", "0", "--tool-call-parser", "x"], "hermes"),
        (["serve", "m", "--port", "0", "--reasoning-parser", "x"], "deepseek_r1"),
        (["serve", "m", "--api-key", ""], "not empty"),
        (["serve", "m", "--api-key"], "--api-key"),
        (["serve", "m", "--shutdown-timeout", "nan"], "shutdown_timeout"),
        (["serve", "m", "--ssl-keyfile", "key.pem"], "--ssl-certfile"),
        (["serve", "m", "--ssl-certfile", "c", "--ssl-ca-certs", "ca"], "--ssl-cert-reqs"),
        (["serve", "m", "--port", "0", "--ssl-certfile", "absent.pem"], "absent.pem"),
        (["serve", "m", "--port", "0", "--ssl-certfile", __file__], "in PEM"),
        (["serve", "m", "--port", "0", "--otlp-traces-endpoint", "grpc://127.0.0.1"], "OTLP/HTTP"),
        (["serve", "./absent/model", "--port", "0"], "absent/model"),
        (["chat", "m", "--url", "127.0.0.1:1"], "not both"),
        (["chat", "--url", "ftp://127.0.0.1"], "http://"),
    ],
)
def test_a_mistake_is_one_line(fails, argv, cause):
    assert cause in fails(*argv)


def test_the_weight_cache_is_a_flag_and_a_key_of_a_config_file(parse, tmp_path):
    (file := tmp_path / "options.yaml").write_text("weight-cache: packed\n")
    for flags in (["--weight-cache", "packed"], ["--config", str(file)]):
        assert parse("m", *flags)[0].weight_cache == "packed"


def test_the_options_that_replace_files(parse):
    flags = "--tokenizer base --tokenizer-revision 1.10 --download-dir d --hf-token 123"
    engine, _ = parse("m", *flags.split(), "--hf-overrides.rope_parameters.factor", "4")
    assert (engine.tokenizer, engine.tokenizer_revision) == ("base", "1.10")
    assert (engine.download_dir, engine.hf_token) == ("d", "123")
    assert engine.hf_overrides == {"rope_parameters": {"factor": 4}}
    # Without a value it asks for the user's own token, which is the default.
    assert (
        parse("m", "--hf-token")[0] == parse("m", "--hf_token", "--dtype=auto")[0] == parse("m")[0]
    )


def test_the_last_of_a_repeated_flag_wins(parse):
    flags = "--host=0.0.0.0 m --host 127.0.0.1 --port=0 --seed 1 --seed 2 --api-key a --api-key b"
    engine, server = parse(*flags.split(), "--enable-prefix-caching", "--no-enable-prefix-caching")
    assert (server.host, server.api_key) == ("127.0.0.1", ("a", "b"))
    assert (engine.seed, engine.enable_prefix_caching) == (2, False)


@pytest.mark.parametrize("key", ["[]", "[secret", "{}"])
def test_a_key_is_never_read_as_json(parse, key):
    assert parse("m", "--port=0", "--api-key", key)[1].api_key == (key,)


@pytest.mark.parametrize("variable", ["TOKENMILL_API_KEY", "VLLM_API_KEY"])
def test_the_key_of_the_environment(parse, fails, monkeypatch, variable):
    monkeypatch.setenv(variable, "sk-secret")
    options = parse("m", "--port=0")[1]
    assert options.api_key == ("sk-secret",)
    assert "secret" not in repr(options)
    assert parse("m", "--port=0", "--api-key", "a", "b")[1].api_key == ("a", "b")
    monkeypatch.setenv(variable, "")
    assert variable in fails("serve", "m", "--port=0")


@pytest.mark.parametrize(
    ("flags", "warns"),
    [(["--host=0.0.0.0"], True), (["--host=0.0.0.0", "--api-key=k"], False), ([], False)],
)
def test_an_open_address_without_a_key_warns(fails, caplog, flags, warns):
    # The model is absent, so the port is never opened.
    assert "./absent" in fails("serve", "./absent", "--port=0", *flags)
    assert ("--api-key" in caplog.text) == warns


def test_a_busy_port_is_reported_before_the_model_is_looked_for(fails):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"{port}: Address already in use" in fails("serve", "./absent", "--port", port)


def test_a_server_that_is_not_there_is_one_line(fails):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert f"cannot reach {url}/v1" in fails("chat", "--url", url, "-q", "Hello")


def test_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out.strip() == tokenmill.__version__


def test_help_and_the_remote_client_import_nothing_heavy():
    code = (
        "import sys, tokenmill.cli.remote, tokenmill.cli.interactive\n"
        "from tokenmill.cli.main import main\n"
        "main(['--help']); main(['serve', '--help'])\n"
        "sys.exit(' '.join({'numpy', 'fastapi', 'pydantic', 'tokenizers'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("limit", ['={"image":2}', ".image=2", "=image=2"])
def test_the_flags_for_images(parse, limit):
    flags = [f"--limit-mm-per-prompt{limit}", "--allowed-media-domains", "a.org", "b.org:8080"]
    engine, _ = parse("m", "--port=0", *flags, "--max-image-bytes", "5MB")
    assert engine.limit_mm_per_prompt == {"image": 2}
    assert list(engine.allowed_media_domains) == ["a.org", "b.org:8080"]
    assert engine.max_image_bytes == 5_000_000

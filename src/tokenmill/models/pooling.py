"""How a model embeds or scores, from the files that sentence-transformers saves beside it."""

from collections.abc import Mapping
from dataclasses import replace

from tokenmill.backends.ops import Activation, Pooling
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.modules import Module, read_modules, read_settings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.sections import PoolingConfig
from tokenmill.errors import CheckpointError
from tokenmill.models.family import Family
from tokenmill.models.heads import Dense, PoolerSpec
from tokenmill.models.stack import DecoderSpec, EncoderSpec
from tokenmill.models.transformer import Transformer
from tokenmill.models.weights import Weights

_MODES: Mapping[str, Pooling] = {"cls": "first", "lasttoken": "last", "mean": "mean", "max": "max"}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_IDENTITY = "torch.nn.modules.linear.Identity"
_SIGMOID = "torch.nn.modules.activation.Sigmoid"
_TANH = "torch.nn.modules.activation.Tanh"
_ACTIVATIONS: Mapping[str, Activation | None] = {
    _IDENTITY: None,
    _TANH: "tanh",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
}
_OUTER = "config_sentence_transformers.json"
_INNER = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]


def embedder(checkpoint: Checkpoint, stack: DecoderSpec | EncoderSpec) -> Transformer:
    """Without modules.json, an encoder gives its mean, and a decoder its last token's direction."""
    if code := Settings(checkpoint.name, checkpoint.config).section("auto_map").get("AutoModel"):
        raise CheckpointError(
            f"{checkpoint.name} embeds with code of its own ({code}), which is never run, and "
            "which may attend in both directions. If it computes what Transformers does, remove "
            "'auto_map' from a copy of its config.json."
        )
    modules, width = read_modules(checkpoint), stack.embedding.tokens.shape[1]
    if not modules:
        decodes = isinstance(stack, DecoderSpec)
        head = PoolerSpec("last" if decodes else "mean")
        return _model(checkpoint, stack, head, PoolingConfig(width, normalize=decodes))
    pool = modules.pop(0) if modules[0].kind == "Pooling" else None
    denses, normalizes = _take(modules, "Dense"), _take(modules, "Normalize")
    _refuse_rest(checkpoint, modules)
    if pool is None:
        raise CheckpointError(f"{checkpoint.name}: modules.json has no Pooling module")
    for module in (*denses, *normalizes):
        for key in ("module_input_name", "module_output_name"):
            _config(checkpoint, module).require(key, "sentence_embedding")
    layers = []
    for module in denses:
        layers.append(_dense(checkpoint, module, width))
        width = layers[-1].projection.weight.shape[0]
    settings = _config(checkpoint, pool)
    head = PoolerSpec(_mode(settings), layers)
    if _prompt(checkpoint) and head.pooling != "last":
        settings.require("include_prompt", True)
    return _model(checkpoint, stack, head, PoolingConfig(width, normalize=bool(normalizes)))


def scorer(checkpoint: Checkpoint, family: Family, stack: DecoderSpec | EncoderSpec) -> Transformer:
    """A single label gets a sigmoid, unless the files name another activation."""
    _refuse_rest(checkpoint, read_modules(checkpoint))
    config = Settings(checkpoint.name, checkpoint.config)
    labels = len(config.section("id2label").values) or config.count("num_labels", 2)
    sigmoid = labels == 1
    # From the oldest place to the newest, which wins.
    for settings, key in (
        (config, "sbert_ce_default_activation_function"),
        (config.section("sentence_transformers"), "activation_fn"),
        (_file(checkpoint, _OUTER), "activation_fn"),
    ):
        if settings.get(key):
            sigmoid = settings.choice(key, {_SIGMOID: True, _IDENTITY: False})
    head = family.classifier(stack.embedding.tokens.shape[1], labels)
    model = _model(checkpoint, stack, head, PoolingConfig(labels, sigmoid=sigmoid))
    return replace(model, task="score")


def _model(
    checkpoint: Checkpoint,
    stack: DecoderSpec | EncoderSpec,
    head: PoolerSpec,
    pooling: PoolingConfig,
) -> Transformer:
    """Adds what the files say of the text that goes in."""
    files = (_file(checkpoint, name) for name in _INNER)
    inner = next((file for file in files if file.values), _file(checkpoint, _INNER[0]))
    for key in ("processing_kwargs", "config_args", "config_kwargs"):
        inner.require(key, {})
    inner.require("transformer_task", "feature-extraction", "sequence-classification")
    if "message" in inner.section("modality_config").values:
        raise inner.refuse("modality_config", "plain text, without a chat template")
    _file(checkpoint, _OUTER).require("truncate_dim", None)
    length = inner.optional_count("max_seq_length")
    if length is None and inner.values:
        declared = _file(checkpoint, "tokenizer_config.json").get("model_max_length")
        length = declared if isinstance(declared, int) and declared > 0 else None
    types = stack.embedding.types
    pooling = replace(
        pooling,
        lower_case=inner.flag("do_lower_case"),
        prompt=_prompt(checkpoint),
        has_token_types=types is not None and types.shape[0] > 1,
    )
    length = min(stack.context_length, length or stack.context_length)
    return Transformer(checkpoint.name, stack, head, length, "embed", pooling)


def _take(modules: list[Module], kind: str) -> list[Module]:
    """Removes the leading modules of one kind."""
    taken: list[Module] = []
    while modules and modules[0].kind == kind:
        taken.append(modules.pop(0))
    return taken


def _refuse_rest(checkpoint: Checkpoint, modules: list[Module]) -> None:
    if modules:
        raise CheckpointError(
            f"{checkpoint.name}: the module {modules[0].kind!r} in modules.json is not supported "
            "there; tokenmill runs a classifier alone, or a Transformer and then Pooling, Dense "
            "and Normalize in this order"
        )


def _mode(settings: Settings) -> Pooling:
    prefix = "pooling_mode_"
    old = [key.removeprefix(prefix) for key in settings.values if key.startswith(prefix)]
    chosen = [_OLD_MODES.get(name, name) for name in old if settings.get(prefix + name)]
    modes = settings.get("pooling_mode", chosen or "mean")
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    return settings.with_values({"pooling_mode": mode}).choice("pooling_mode", _MODES)


def _dense(checkpoint: Checkpoint, module: Module, inputs: int) -> Dense:
    settings = _config(checkpoint, module)
    settings.require("use_residual", False)
    own = checkpoint if checkpoint.invent else replace(checkpoint, tensors=module.tensors())
    linear = Weights(own, f"{module.folder}/").linear(
        "linear", settings.count("out_features"), inputs, settings.flag("bias", True)
    )
    activation = settings.choice("activation_function", _ACTIVATIONS, _TANH)
    return Dense(replace(linear, origin=None), activation)


def _prompt(checkpoint: Checkpoint) -> str:
    outer = _file(checkpoint, _OUTER)
    name = outer.text("default_prompt_name", "")
    return outer.section("prompts").text(name) if name else ""


def _config(checkpoint: Checkpoint, module: Module) -> Settings:
    settings = _file(checkpoint, f"{module.folder}/config.json")
    if not settings.values and module.kind != "Normalize":
        raise CheckpointError(
            f"{checkpoint.name} lacks {module.folder}/config.json, which its modules.json needs. "
            "Copy the model with its subfolders."
        )
    return settings


def _file(checkpoint: Checkpoint, name: str) -> Settings:
    return Settings(checkpoint.name, read_settings(checkpoint, name), name)

"""How a model embeds or classifies: by its config, the files that sentence-transformers saves
beside it, and `pooler_config`."""

from collections.abc import Mapping
from dataclasses import replace

from tokenmill.backends.ops import Activation, Pooling, Projection
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.modules import Module, read_modules, read_settings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.choices import PoolingTask
from tokenmill.config.json import Json
from tokenmill.config.pooler import PoolerConfig
from tokenmill.config.sections import Labels, PairTemplate, PoolingConfig
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.family import Family
from tokenmill.models.heads import TOKEN_CLASSIFIER, Dense, PoolerSpec
from tokenmill.models.stack import DecoderSpec, EncoderSpec
from tokenmill.models.transformer import Transformer
from tokenmill.models.weights import Weights

_POOLING_TYPES: Mapping[str, Pooling] = {"CLS": "first", "LAST": "last", "MEAN": "mean"}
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
_GGUF_MODE = "gguf_pooling_mode"
"""GGUF does not record whether a model normalizes, and llama.cpp's server always does."""
_LOGIT_SCORE = "LogitScore"
_NOT_VARIABLES = ("chat_template", "continue_final_message", "truncation", "max_length")
"""Keywords of `apply_chat_template` that change the input, but do not go to the template."""


def embedder(
    checkpoint: Checkpoint, family: Family, stack: DecoderSpec | EncoderSpec
) -> Transformer:
    """Without modules.json, an encoder gives its mean, and a decoder its last token's direction."""
    if code := family.own_code():
        raise CheckpointError(
            f"{checkpoint.name} embeds with code of its own ({code}), which is never run, and "
            "which may attend in both directions. If it computes what Transformers does, remove "
            "'auto_map' from a copy of its config.json."
        )
    modules, width = read_modules(checkpoint), stack.embedding.tokens.shape[1]
    if not modules:
        decodes = isinstance(stack, DecoderSpec)
        config = Settings(checkpoint.name, checkpoint.config)
        head = PoolerSpec(config.choice(_GGUF_MODE, _MODES, "lasttoken" if decodes else "mean"))
        normalize = decodes or _GGUF_MODE in config.values
        return _model(checkpoint, stack, head, PoolingConfig(width, normalize=normalize))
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


def has_logit_score(checkpoint: Checkpoint) -> bool:
    return any(module.kind == _LOGIT_SCORE for module in read_modules(checkpoint))


def classifies(checkpoint: Checkpoint, task: PoolingTask, *, has_head: bool) -> bool:
    """Whether `task` needs a classification head. Any model can embed without one."""
    if not task.endswith("classify"):
        return False
    if not (has_head or checkpoint.config.get("classifier_from_token")):
        raise ConfigError(
            f"the task is {task!r}, but {checkpoint.name} has no classification head; name a model "
            "that was trained as a classifier"
        )
    return True


def scorer(
    checkpoint: Checkpoint, family: Family, stack: DecoderSpec | EncoderSpec, architecture: str
) -> Transformer:
    """A single label's score gets a sigmoid, unless the files name another activation."""
    config, width = Settings(checkpoint.name, checkpoint.config), stack.embedding.tokens.shape[1]
    count = len(config.section("id2label").values) or config.count("num_labels", 2)
    if answers := _answer_tokens(checkpoint, family):
        count, head = 1, _logit_head(family, stack, answers)
    elif architecture.endswith(TOKEN_CLASSIFIER):
        head = PoolerSpec("all", family.token_classifier(width, count))
    else:
        head = family.classifier(width, count)
    sigmoid = None
    # From the oldest place to the newest, which wins.
    for settings, key in (
        (config, "sbert_ce_default_activation_function"),
        (config.section("sentence_transformers"), "activation_fn"),
        (_file(checkpoint, _OUTER), "activation_fn"),
    ):
        if settings.get(key):
            sigmoid = settings.choice(key, {_SIGMOID: True, _IDENTITY: False})
    pooling = PoolingConfig(
        count,
        sigmoid=count == 1 if sigmoid is None else sigmoid,
        pair_template=_pair_template(checkpoint),
        labels=_labels(config, count, sigmoid),
        per_token=head.pooling == "all",
    )
    return replace(_model(checkpoint, stack, head, pooling), task="score")


def _labels(config: Settings, count: int, sigmoid: bool | None) -> Labels:
    """`problem_type` wins over the activation that sentence-transformers names, as in vLLM."""
    given = {str(index): name for index, name in config.section("id2label").values.items()}
    names = tuple(str(given.get(str(index), f"LABEL_{index}")) for index in range(count))
    if config.get("problem_type") is None:
        return Labels(
            names, exclusive=count > 1 and not sigmoid, use_activation=sigmoid is not False
        )
    problems = {
        "single_label_classification": Labels(names, exclusive=count > 1, use_activation=True),
        "multi_label_classification": Labels(names, exclusive=False, use_activation=True),
        "regression": Labels(names, exclusive=False, use_activation=False),
    }
    return problems.get(str(config.get("problem_type")), problems["single_label_classification"])


def configured(model: Transformer, pooler: PoolerConfig) -> Transformer:
    """With what the operator has chosen in place of what the files say."""
    head, pooling = model.head, model.pooling
    assert isinstance(head, PoolerSpec)
    assert pooling is not None
    kind = pooler.pooling_type or pooler.seq_pooling_type
    per_token = pooler.task.startswith("token_") if pooler.task else pooling.per_token and not kind
    if pooler.task and pooler.pooling_type and per_token != (kind == "ALL"):
        raise ConfigError(f"pooler_config: the task {pooler.task!r} cannot pool with {kind!r}")
    if per_token or kind == "ALL":
        head = replace(head, pooling="all")
    elif pooling.per_token:
        raise ConfigError(f"{model.name} classifies tokens, and cannot pool them")
    elif kind:
        head = replace(head, pooling=_POOLING_TYPES[kind])
    if pooler.dimensions and (pooling.labels or pooler.dimensions > pooling.width):
        has = "is a classifier" if pooling.labels else f"has {pooling.width}"
        raise ConfigError(
            f"pooler_config: dimensions is {pooler.dimensions}, but {model.name} {has}"
        )
    pooling = replace(pooling, per_token=head.pooling == "all", dimensions=pooler.dimensions)
    if (use := pooler.uses_activation(has_labels=pooling.labels is not None)) is not None:
        labels = pooling.labels and replace(pooling.labels, use_activation=use)
        pooling = replace(pooling, normalize=use, sigmoid=use, labels=labels)
    return replace(model, head=head, pooling=pooling)


def _answer_tokens(checkpoint: Checkpoint, family: Family) -> list[int]:
    """If the model scores with its own logits: the id of "yes", and then perhaps that of "no"."""
    modules = read_modules(checkpoint)
    module = modules.pop(0) if modules and modules[0].kind == _LOGIT_SCORE else None
    _refuse_rest(checkpoint, modules)
    if module:
        settings = _config(checkpoint, module)
        settings.require("module_input_name", "causal_logits")
        true, false = settings.count("true_token_id", least=0), settings.get("false_token_id")
        return [true] if false is None else [true, settings.count("false_token_id", least=0)]
    # vLLM's users say the same in hf_overrides.
    config = Settings(checkpoint.name, checkpoint.config)
    tokens = config.items("classifier_from_token", str)
    if not tokens or "score" in family.weights:
        return []
    config.require("method", "from_2_way_softmax" if len(tokens) > 1 else "no_post_processing")
    ids = [
        id for token in tokens if (id := checkpoint.text.tokenizer.token_to_id(token)) is not None
    ]
    if not len(ids) == len(tokens) <= 2:
        raise config.refuse("classifier_from_token", 'tokens of its own, such as ["no", "yes"]')
    return ids[::-1]


def _logit_head(family: Family, stack: DecoderSpec | EncoderSpec, answers: list[int]) -> PoolerSpec:
    """The first token's logit less the second's, which takes only one row of weights."""
    if not isinstance(stack, DecoderSpec):
        raise family.config.error("it is an encoder, and has no logits to score with")
    head, size = family.head(stack.embedding.tokens), stack.embedding.tokens.shape[0]
    if max(answers) >= size or len(set(answers)) < len(answers):
        raise family.config.error(
            f"it scores with the tokens {answers}, which must differ and be below {size}"
        )
    if head.soft_cap:
        raise family.config.error("its logits are capped, and scoring with those is not supported")
    factors = dict(zip(answers, (head.scale, -head.scale), strict=False))
    weight, bias = head.projection.weight, head.projection.bias
    row = Projection(views.sum_of_rows(weight, factors), bias and views.sum_of_rows(bias, factors))
    return PoolerSpec("last", [Dense(row)])


def _pair_template(checkpoint: Checkpoint) -> PairTemplate | None:
    inner = _inner(checkpoint)
    if "message" not in inner.section("modality_config").values:
        return None
    message = inner.section("modality_config").section("message")
    variables = inner.section("processing_kwargs").section("chat_template")
    for key in _NOT_VARIABLES:
        variables.require(key, None)
    return PairTemplate(
        message.choice("format", {"flat": False, "structured": True}, "flat"), variables.values
    )


def _inner(checkpoint: Checkpoint) -> Settings:
    files = (_file(checkpoint, name) for name in _INNER)
    return next((file for file in files if file.values), _file(checkpoint, _INNER[0]))


def _model(
    checkpoint: Checkpoint,
    stack: DecoderSpec | EncoderSpec,
    head: PoolerSpec,
    pooling: PoolingConfig,
) -> Transformer:
    """Adds what the files say of the text that goes in."""
    inner, template = _inner(checkpoint), pooling.pair_template
    for key in ("config_args", "config_kwargs"):
        inner.require(key, {})
    honoured: list[Json] = [{"chat_template": template.variables}] if template else []
    inner.require("processing_kwargs", {}, *honoured)
    logits = ["text-generation"] if has_logit_score(checkpoint) else []
    inner.require("transformer_task", "feature-extraction", "sequence-classification", *logits)
    if not template and "message" in inner.section("modality_config").values:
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
            "there; tokenmill runs a classifier alone, or a Transformer and then either LogitScore "
            "or Pooling, Dense and Normalize in this order"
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

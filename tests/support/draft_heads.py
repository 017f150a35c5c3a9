"""Draft heads made of Transformers' layers, wired as vLLM wires them, and their checkpoints."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

NEXTN_NAMES = {"0": "", "fc": "eh_proj.", "norm": "shared_head.norm."}
NEXTN_NAMES |= {"pre_fc_norm_embedding": "enorm.", "pre_fc_norm_hidden": "hnorm."}


def causal_mask(length):
    return torch.full((length, length), -1e30).triu(1)[None, None]


class Head(nn.Module):
    def randomize(self):
        generator = torch.Generator().manual_seed(1)
        for weight in self.parameters():
            values = torch.randn(weight.shape, generator=generator)
            scaled = values / weight.shape[-1] ** 0.5 if weight.ndim > 1 else values / 4 + weight
            weight.data.copy_(scaled.bfloat16())
        return self.eval()

    def check(self, network, tokens, guesses):
        """Each (token, logprob) after `tokens` is this head's greedy guess, or ties with it."""
        ids = torch.tensor([tokens])
        with torch.inference_mode():
            states = self.states(network, ids[:, :-1])
            for token, logprob in guesses:
                logits, outputs = self(network, states, ids[:, 1:])
                logprobs = logits[0, -1].log_softmax(-1)
                assert abs(logprobs[token] - logprob) < 0.01
                assert abs(logprobs.max() - logprob) < 0.01
                states = torch.cat([states, outputs[:, -1:]], dim=1)
                ids = torch.cat([ids, torch.tensor([[token]])], dim=1)


class Mtp(Head):
    """A multi-token prediction layer, with the names that Qwen gives it."""

    def __init__(self, network):
        super().__init__()
        body, width = network.get_decoder(), network.config.get_text_config().hidden_size
        attends = max(i for i, layer in enumerate(body.layers) if hasattr(layer, "self_attn"))
        self.is_qwen, self.index = network.config.model_type.startswith("qwen"), len(body.layers)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([copy.deepcopy(body.layers[attends])])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(body.norm) for _ in range(3)
        )

    def states(self, network, ids):
        return network.model(ids, use_cache=False).last_hidden_state

    def positions(self, network, ids):
        positions = torch.arange(ids.shape[1])[None]
        is_mrope = network.config.model_type.startswith("qwen3_5")
        return positions.expand(3, 1, -1) if is_mrope else positions

    def embedded(self, network, ids):
        return network.get_input_embeddings()(ids)

    def forward(self, network, states, ids):
        embedded = self.pre_fc_norm_embedding(self.embedded(network, ids))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], dim=-1))
        angles = network.get_decoder().rotary_emb(x, self.positions(network, ids))
        x = self.layers[0](x, position_embeddings=angles, attention_mask=causal_mask(ids.shape[1]))
        return network.lm_head(self.norm(x)), self.norm(x)

    def published_name(self, name):
        if self.is_qwen:
            return f"mtp.{name}"
        module, _, rest = name.removeprefix("layers.").partition(".")
        return f"model.layers.{self.index}.{NEXTN_NAMES[module]}{rest}"

    def add_to(self, folder):
        """The model's checkpoint gets the head, with one tensor for each expert as published."""
        path, own = Path(folder, "model.safetensors"), {}
        for name, tensor in self.state_dict().items():
            module, _, kind = self.published_name(name).rpartition(".")
            if not module.endswith(".experts"):
                own[f"{module}.{kind}"] = tensor
                continue
            kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for index, expert in enumerate(tensor):
                for each, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                    own[f"{module}.{index}.{each}.weight"] = part.clone()
        save_file(load_file(path) | own, path, {"format": "pt"})
        return str(folder)


class Eagle3(Head):
    """`options` are keys of its config. `token_ids` are those that it can guess."""

    def __init__(self, network, token_ids=None, **options):
        super().__init__()
        target, width = network.config, network.config.hidden_size
        self.sizes = {"model_type": "llama", "hidden_size": width, "vocab_size": target.vocab_size}
        self.sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 500.0}
        self.sizes |= {"intermediate_size": 96, "num_hidden_layers": 1}
        config = transformers.AutoConfig.for_model(**self.sizes)
        config._attn_implementation = "eager"
        self.options, count = options, target.num_hidden_layers
        self.taps = options.get("eagle_aux_hidden_state_layer_ids", (2, count // 2, count - 3))
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(width), llama.LlamaRMSNorm(width)
        self.fc = nn.Linear(len(self.taps) * width, width, bias=False)
        if options.get("norm_before_fc"):
            self.input_norm = llama.LlamaRMSNorm(len(self.taps) * width)
        if options.get("fc_norm"):
            self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(width) for _ in self.taps)
        ids = torch.tensor(token_ids or range(target.vocab_size))
        self.lm_head = nn.Linear(width, len(ids), bias=False)
        self.register_buffer("d2t", ids - torch.arange(len(ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(target.vocab_size), ids))

    def states(self, network, ids):
        inputs, modules = [], [*network.model.layers, network.model.norm]
        hooks = [
            modules[tap].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
            for tap in self.taps
        ]
        network.model(ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        if self.options.get("fc_norm"):
            inputs = [norm(x) for norm, x in zip(self.fc_norm, inputs, strict=True)]
        x = torch.cat(inputs, dim=-1)
        return self.fc(self.input_norm(x) if self.options.get("norm_before_fc") else x)

    def forward(self, network, states, ids):
        layer, normed = self.midlayer, self.midlayer.hidden_norm(states)
        x = torch.cat([layer.input_layernorm(network.model.embed_tokens(ids)), normed], dim=-1)
        angles = self.rotary(x, torch.arange(ids.shape[1])[None])
        x = layer.self_attn(x, angles, causal_mask(ids.shape[1]))[0]
        x = x + (normed if self.options.get("norm_before_residual") else states)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((*ids.shape, len(self.t2d)), -1e4)
        logits[..., self.d2t + torch.arange(len(self.d2t))] = self.lm_head(self.norm(x))
        return logits, self.norm(x) if self.options.get("norm_output") else x

    def save(self, folder, layout="original"):
        """As the authors do, in a pickle, or as Speculators does."""
        folder, tensors = Path(folder), self.state_dict()
        folder.mkdir(parents=True, exist_ok=True)
        config = {"draft_vocab_size": len(self.d2t), **self.options}
        if layout == "original":
            config |= self.sizes | {"architectures": ["LlamaForCausalLM"]}
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
            config |= {"transformer_layer_config": self.sizes, "target_hidden_size": None}
            renamed = {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}
            save_file(renamed, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

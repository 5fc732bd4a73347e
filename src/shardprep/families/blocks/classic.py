"""Decoders from before Llama, each with names and a QKV order of its own."""

from collections.abc import Iterator

from shardprep.base.errors import ShardprepError
from shardprep.families.blueprint import Attention, Blueprint
from shardprep.families.configs.config import Config
from shardprep.geometry.axes import (
    Axis,
    BlockedQkv,
    Even,
    GroupedQkv,
    GroupSize,
    Heads,
    KeyValue,
    Packed,
    Query,
    Size,
)


class _ClassicDecoder:
    """What these families share. `activation` is the config key that names it, if one does."""

    def __init__(
        self,
        blueprint: Blueprint,
        config: Config,
        activation: str = "activation_function",
        hidden: tuple[str, ...] = ("hidden_size",),
    ) -> None:
        self.blueprint, self.config = blueprint, config
        self.activation = config.get(activation) if activation else "gelu"
        self.hidden, self.depth = config.size(*hidden), config.size("num_hidden_layers")
        count = config.size("num_attention_heads")
        self.heads = Heads(count, count)
        self.head_size = self.hidden // count
        self.cached_per_head = 2 * self.head_size
        self.sizes: dict[str, Size] = {}  # the attributes that its attention reads as it runs
        self.per_head_arguments: tuple[str, ...] = ()
        if self.hidden % count:
            raise ShardprepError(
                f"config.json has {count} attention heads, which do not divide its hidden size "
                f"of {self.hidden}. Restore both from the original model."
            )

    @property
    def query(self) -> Query:
        return Query(self.heads, self.head_size)

    @property
    def head_count(self) -> Query:
        return Query(self.heads, 1)

    @property
    def qkv_by_kind(self) -> Axis:
        key_value = KeyValue(self.heads, self.head_size)
        return Packed((self.query, key_value, key_value))

    @property
    def qkv_by_group(self) -> Axis:
        return GroupedQkv(self.heads, self.head_size)

    def embedding(self, module: str) -> None:
        self.blueprint.embedding(module, self.config.size("vocab_size"), self.hidden)

    def layers(self, module: str) -> Iterator[str]:
        return (f"{module}.{index}" for index in range(self.depth))

    def norms(self, parent: str, *names: str, bias: bool = True) -> None:
        for name in names:
            self.blueprint.norm(f"{parent}.{name}", self.hidden, bias)

    def attention(
        self,
        module: str,
        inputs: dict[str, Axis] | None,
        output: str,
        biases: tuple[bool, bool] = (True, True),
        transposed: bool = False,
    ) -> None:
        """`inputs` is None for separate q_proj, k_proj and v_proj."""
        size, arguments = self.head_size, self.per_head_arguments
        attention = Attention(self.heads, size, self.cached_per_head, per_head_arguments=arguments)
        self.blueprint.attention(module, attention)
        self.blueprint.resize(module, **self.sizes)
        for name, axis in (inputs or {f"{kind}_proj": self.query for kind in "qkv"}).items():
            self.blueprint.linear(f"{module}.{name}", axis, self.hidden, biases[0], transposed)
        self.blueprint.linear(f"{module}.{output}", self.hidden, self.query, biases[1], transposed)

    def mlp(
        self,
        module: str,
        up: str,
        down: str,
        width_key: str = "",
        bias: bool = True,
        transposed: bool = False,
        activation: str = "act",
    ) -> None:
        inner = Even(self.config.size(*filter(None, [width_key]), otherwise=4 * self.hidden))
        self.blueprint.linear(f"{module}.{up}", inner, self.hidden, bias, transposed)
        self.blueprint.linear(f"{module}.{down}", self.hidden, inner, bias, transposed)
        self.blueprint.activation(f"{module}.{activation}", self.activation)


def opt(blueprint: Blueprint, config: Config) -> None:
    net, body = _ClassicDecoder(blueprint, config), "model.decoder"
    bias, affine = map(config.flag, ("enable_bias", "layer_norm_elementwise_affine"))
    net.sizes = {"num_heads": net.head_count}
    narrow = config.size("word_embed_proj_dim", otherwise=net.hidden)
    blueprint.embedding(f"{body}.embed_tokens", config.size("vocab_size"), narrow)
    positions = config.size("max_position_embeddings") + 2
    blueprint.tensor(f"{body}.embed_positions.weight", positions, net.hidden)
    if narrow != net.hidden:
        blueprint.tensor(f"{body}.project_in.weight", net.hidden, narrow)
        blueprint.tensor(f"{body}.project_out.weight", narrow, net.hidden)
    for layer in net.layers(f"{body}.layers"):
        if affine:
            net.norms(layer, "self_attn_layer_norm", "final_layer_norm")
        net.attention(f"{layer}.self_attn", None, "out_proj", (bias, bias))
        net.mlp(layer, "fc1", "fc2", "ffn_dim", bias, activation="activation_fn")
    if not config.flag("do_layer_norm_before") or config.flag("_remove_final_layer_norm"):
        blueprint.unused.append("decoder.final_layer_norm.")
    elif affine:
        net.norms(body, "final_layer_norm")
    blueprint.head()


def _with_position_table(net: _ClassicDecoder) -> Iterator[str]:
    """The frame of GPT-2 and its descendants; yields each layer for its attention and MLP."""
    net.embedding("transformer.wte")
    positions = net.config.size("max_position_embeddings")
    net.blueprint.tensor("transformer.wpe.weight", positions, net.hidden)
    for layer in net.layers("transformer.h"):
        net.norms(layer, "ln_1", "ln_2")
        yield layer
    net.norms("transformer", "ln_f")
    net.blueprint.head()


def gpt2(blueprint: Blueprint, config: Config) -> None:
    net = _ClassicDecoder(blueprint, config)
    net.sizes = {"num_heads": net.head_count, "split_size": net.query}
    for layer in _with_position_table(net):
        net.attention(f"{layer}.attn", {"c_attn": net.qkv_by_kind}, "c_proj", transposed=True)
        net.mlp(f"{layer}.mlp", "c_fc", "c_proj", "n_inner", transposed=True)


def gpt_bigcode(blueprint: Blueprint, config: Config) -> None:
    net = _ClassicDecoder(blueprint, config)
    if config.flag("multi_query"):
        net.heads = Heads(net.heads.query, 1)
    net.sizes = {"num_heads": net.head_count, "embed_dim": net.query}
    net.sizes["kv_dim"] = KeyValue(net.heads, net.head_size)
    net.sizes["num_key_value_groups"] = GroupSize(net.heads)
    for layer in _with_position_table(net):
        net.attention(f"{layer}.attn", {"c_attn": net.qkv_by_group}, "c_proj")
        net.mlp(f"{layer}.mlp", "c_fc", "c_proj", "n_inner")


def gpt_neo(blueprint: Blueprint, config: Config) -> None:
    net = _ClassicDecoder(blueprint, config)
    net.sizes = {"num_heads": net.head_count}
    for layer in _with_position_table(net):
        net.attention(f"{layer}.attn.attention", None, "out_proj", (False, True))
        net.mlp(f"{layer}.mlp", "c_fc", "c_proj", "intermediate_size")


def _like_gptj(net: _ClassicDecoder, inputs: dict[str, Axis] | None) -> None:
    net.sizes["num_attention_heads"] = net.head_count
    net.embedding("transformer.wte")
    for layer in net.layers("transformer.h"):
        net.norms(layer, "ln_1")
        net.attention(f"{layer}.attn", inputs, "out_proj", (False, False))
        net.mlp(f"{layer}.mlp", "fc_in", "fc_out", "n_inner")
    net.norms("transformer", "ln_f")
    net.blueprint.head(bias=True)


def gptj(blueprint: Blueprint, config: Config) -> None:
    _like_gptj(_ClassicDecoder(blueprint, config), None)


def codegen(blueprint: Blueprint, config: Config) -> None:
    """Its fused projection is in four blocks, one for each core that it was trained on."""
    net = _ClassicDecoder(blueprint, config)
    if net.heads.query % 4:
        raise config.wrong("n_head", "a multiple of 4")
    net.heads = Heads(net.heads.query, 4)
    net.cached_per_head *= net.heads.query // 4
    net.sizes = {"mp_num": KeyValue(net.heads, 1), "embed_dim": net.query}
    _like_gptj(net, {"qkv_proj": BlockedQkv(net.heads, net.head_size)})


def gpt_neox(blueprint: Blueprint, config: Config) -> None:
    net = _ClassicDecoder(blueprint, config, "hidden_act")
    bias = config.flag("attention_bias")
    net.embedding("gpt_neox.embed_in")
    for layer in net.layers("gpt_neox.layers"):
        net.norms(layer, "input_layernorm", "post_attention_layernorm")
        qkv = {"query_key_value": net.qkv_by_group}
        net.attention(f"{layer}.attention", qkv, "dense", (bias, bias))
        net.mlp(f"{layer}.mlp", "dense_h_to_4h", "dense_4h_to_h", "intermediate_size")
    net.norms("gpt_neox", "final_layer_norm")
    blueprint.head("embed_out")


def bloom(blueprint: Blueprint, config: Config) -> None:
    net = _ClassicDecoder(blueprint, config, "", ("n_embed", "hidden_size"))
    net.sizes, net.per_head_arguments = {"num_heads": net.head_count}, ("alibi",)
    if config.get("slow_but_exact") and config.size("pretraining_tp", otherwise=1, least=0) > 1:
        reason = "with it, BLOOM bypasses its own linear layers and their biases"
        blueprint.obstacle = config.wrong("slow_but_exact", f"false: {reason}")
    net.embedding("transformer.word_embeddings")
    net.norms("transformer", "word_embeddings_layernorm", "ln_f")
    for layer in net.layers("transformer.h"):
        net.norms(layer, "input_layernorm", "post_attention_layernorm")
        net.attention(f"{layer}.self_attention", {"query_key_value": net.qkv_by_group}, "dense")
        net.mlp(f"{layer}.mlp", "dense_h_to_4h", "dense_4h_to_h")
    blueprint.head()


def falcon(blueprint: Blueprint, config: Config) -> None:
    net = _ClassicDecoder(blueprint, config, "activation", ("n_embed", "hidden_size"))
    bias = config.flag("bias")
    grouped = config.flag("new_decoder_architecture")
    count = net.heads.query
    if grouped:
        net.heads = config.heads(count, config.size("num_kv_heads", otherwise=count))
    elif config.flag("multi_query"):
        net.heads = Heads(count, 1)
    net.sizes = {"num_heads": net.head_count, "num_kv_heads": KeyValue(net.heads, 1)}
    net.sizes["num_key_value_groups"] = GroupSize(net.heads)
    net.per_head_arguments = ("alibi", "attention_mask") if config.get("alibi") else ()
    norms = ["input_layernorm"]
    if not config.flag("parallel_attn"):
        norms.append("post_attention_layernorm")
    elif config.size("num_ln_in_parallel_attn", otherwise=1 + grouped) == 2:
        norms = ["ln_attn", "ln_mlp"]
    net.embedding("transformer.word_embeddings")
    for layer in net.layers("transformer.h"):
        net.norms(layer, *norms)
        qkv = {"query_key_value": net.qkv_by_group}
        net.attention(f"{layer}.self_attention", qkv, "dense", (bias, bias))
        net.mlp(f"{layer}.mlp", "dense_h_to_4h", "dense_4h_to_h", "ffn_hidden_size", bias)
    net.norms("transformer", "ln_f")
    blueprint.head()


def mpt(blueprint: Blueprint, config: Config) -> None:
    net = _ClassicDecoder(blueprint, config, "")
    net.sizes, net.per_head_arguments = {"n_heads": net.head_count}, ("position_bias",)
    net.embedding("transformer.wte")
    for layer in net.layers("transformer.blocks"):
        net.norms(layer, "norm_1", "norm_2", bias=False)
        net.attention(f"{layer}.attn", {"Wqkv": net.qkv_by_kind}, "out_proj", (False, False))
        net.mlp(f"{layer}.ffn", "up_proj", "down_proj", bias=False)
    net.norms("transformer", "norm_f", bias=False)
    blueprint.head()

"""T5: an encoder and a decoder around one embedding."""

from shardprep.families.blueprint import Attention, Blueprint, Role
from shardprep.families.configs.config import Config
from shardprep.geometry.axes import Even, Heads, Query


def t5_feed_forward(config: Config) -> tuple[bool, object]:
    """Whether it is gated, and its activation. The keys that transformers derives override."""
    kind = str(config.get("feed_forward_proj"))
    gated = config.flag("is_gated_act", kind.startswith("gated-"))
    return gated, config.get("dense_act_fn", kind.removeprefix("gated-"))


def t5(blueprint: Blueprint, config: Config) -> None:
    hidden, size = config.size("d_model"), config.size("d_kv")
    count, inner = config.size("num_heads"), Even(config.size("d_ff"))
    heads, depth = Heads(count, count), config.size("num_layers")
    gated, activation = t5_feed_forward(config)
    # transformers copies num_layers to the decoder before another spelling can override it.
    declared = Config({k: v for k, v in config.given.items() if k == "num_layers"}, "t5")
    decoder_depth = config.size("num_decoder_layers", otherwise=declared.size("num_layers"))
    depths = {"encoder": depth, "decoder": decoder_depth}
    if blueprint.auto_class in ("AutoModelForTextEncoding", "AutoModelForTokenClassification"):
        del depths["decoder"]
        blueprint.unused.append("decoder.")

    blueprint.embedding("shared", config.size("vocab_size"), hidden)
    for stack, blocks in depths.items():
        blueprint.add(f"{stack}.embed_tokens.weight", blueprint.weights["shared.weight"])
        blueprint.role(f"{stack}.embed_tokens", Role.EMBEDDING)
        blueprint.tied[f"{stack}.embed_tokens.weight"] = "shared.weight"
        blueprint.tensor(
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            config.size("relative_attention_num_buckets"),
            Query(heads, 1),
        )
        kinds = ["SelfAttention", "EncDecAttention"] if stack == "decoder" else ["SelfAttention"]
        for block in range(blocks):
            layer = f"{stack}.block.{block}.layer"
            for index, kind in enumerate(kinds):
                module = f"{layer}.{index}.{kind}"
                blueprint.norm(f"{layer}.{index}.layer_norm", hidden)
                blueprint.attention(module, Attention(heads, size, 2 * size * (stack == "decoder")))
                blueprint.resize(module, n_heads=Query(heads, 1), inner_dim=Query(heads, size))
                for name in "qkv":
                    blueprint.linear(f"{module}.{name}", Query(heads, size), hidden)
                blueprint.linear(f"{module}.o", hidden, Query(heads, size))
            layer += f".{len(kinds)}"
            blueprint.norm(f"{layer}.layer_norm", hidden)
            for name in ("wi_0", "wi_1") if gated else ("wi",):
                blueprint.linear(f"{layer}.DenseReluDense.{name}", inner, hidden)
            blueprint.linear(f"{layer}.DenseReluDense.wo", hidden, inner)
            blueprint.activation(f"{layer}.DenseReluDense.act", activation)
        blueprint.norm(f"{stack}.final_layer_norm", hidden)
    blueprint.unused.append("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.")
    blueprint.tie_head = (
        True  # whatever the config says: transformers unties only a head that differs
    )
    untied = config.get("tie_word_embeddings") is False
    blueprint.expects_own_head = untied or config.get("scale_decoder_outputs") is False
    blueprint.head()

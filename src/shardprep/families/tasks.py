"""Which Auto class `architectures` asks for, and the head that it puts on the model."""

from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.geometry.cuts import Shape

_GENERATORS = ("AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModelForCausalLM")
_GENERATOR_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
CLASSIFIER_HEADS = ("score.", "classifier.", "qa_outputs.", "classification_head.")


def architecture_of(config: Config) -> str:
    return str((config.items("architectures") or [""])[0] or "")


def blank_blueprint(config: Config) -> Blueprint:
    """An Auto class goes by the model type, so of the name in the config only the end counts."""
    name, classes = architecture_of(config), config.schema.classes
    generator = next(auto for auto in _GENERATORS if auto in classes)
    if not name or name.endswith(_GENERATOR_ENDINGS):
        auto_class = generator
    elif name.endswith("Model"):
        is_encoder = name == classes.get("AutoModelForTextEncoding")
        auto_class = "AutoModelForTextEncoding" if is_encoder else "AutoModel"
    else:
        auto_class = f"AutoModelFor{name.rpartition('For')[2]}"
    blueprint = Blueprint(config.flag("tie_word_embeddings"), auto_class)
    if classes.get(auto_class) != classes[generator]:
        blueprint.task = "bare" if name.endswith("Model") else "classification"
    if blueprint.task == "classification":
        blueprint.copied.update({head: head for head in CLASSIFIER_HEADS})
    return blueprint


def unknown_class(config: Config) -> str:
    names = ", ".join(sorted(set(config.schema.classes.values())))
    own_code = "auto_map" in config.given
    return (
        f"config.json names the class {architecture_of(config):.100}, which transformers' Auto "
        f"classes do not have for {config.model_type}"
        + (": it is the repository's own code, which shardprep never runs" if own_code else "")
        + f". If the weights are those of one of {names}, put that in its architectures."
    )


def head_shapes(blueprint: Blueprint, config: Config, token_head: str) -> dict[str, Shape]:
    """A classifier's tensors, which are copied to every rank."""
    width = blueprint.weights[blueprint.embedding_weight].axes[1]
    assert isinstance(width, int)
    if blueprint.task != "classification":
        return {}
    labels = config.labels

    def linear(module: str, outputs: int, bias: bool = True) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {f"{module}.weight": (outputs, width)}
        return shapes | ({f"{module}.bias": (outputs,)} if bias else {})

    has_encoder = "AutoModelForSeq2SeqLM" in config.schema.classes
    match blueprint.auto_class.removeprefix("AutoModelFor"):
        case "TokenClassification":
            bias = token_head != "score" or config.flag("token_classification_bias", True)
            return linear(token_head, labels, bias)
        case "QuestionAnswering":
            return linear("qa_outputs", labels if has_encoder else 2)
        case "SequenceClassification" if has_encoder:
            dense = linear("classification_head.dense", width)
            return dense | linear("classification_head.out_proj", labels)
        case "SequenceClassification":
            return linear("score", labels, bias=False)
    return {}

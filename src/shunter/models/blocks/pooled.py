"""Makes an embedder or a reranker of a backbone."""

import logging
from collections.abc import Callable
from dataclasses import replace

from shunter.checkpoints import Checkpoint, Config, Weights
from shunter.checkpoints.config import MAX_COUNT
from shunter.checkpoints.pipeline import Pipeline
from shunter.choices import Pooling, TaskChoice
from shunter.errors import LoadError
from shunter.models.blocks import modules
from shunter.models.blocks.decoder import dimensions
from shunter.models.blocks.rope import context_length
from shunter.models.model import Embedding, Model, Prompts, Reranking
from shunter.plan import Embed, Input, Linear, Op, Plan
from shunter.tasks import ModelCard

log = logging.getLogger(__name__)

Classifier = Callable[[Op], tuple[Pooling, Op]]
"""A family's head for sequence classification: its pooling, and one logit from a pooled row."""

CLASSIFIES = "ForSequenceClassification"


def task_of(checkpoint: Checkpoint) -> TaskChoice:
    """As it was asked for, or else as the files say. `AUTO` leaves it to the family."""
    if checkpoint.task is not TaskChoice.AUTO:
        return checkpoint.task
    pipeline = _pipeline(checkpoint)
    scores = "LogitScore" in pipeline or pipeline.settings.text("model_type", "") == "CrossEncoder"
    if scores or (_classifies(checkpoint.config) and "Pooling" not in pipeline):
        return TaskChoice.RERANK
    return TaskChoice.EMBED if checkpoint.pooling or "Pooling" in pipeline else TaskChoice.AUTO


def is_wanted(checkpoint: Checkpoint) -> bool:
    return task_of(checkpoint) in (TaskChoice.EMBED, TaskChoice.RERANK)


def body(weights: Weights, prefix: str, table: str) -> Weights:
    """A backbone that was saved without a head lacks the `prefix` of its tensors' names."""
    return weights / prefix if f"{prefix}.{table}" in weights else weights


def encoder(
    checkpoint: Checkpoint,
    weights: Weights,
    hidden: Op,
    config: Config,
    positions: int,
    classifier: Classifier | None = None,
) -> Model:
    pipeline, task = _pipeline(checkpoint), task_of(checkpoint)
    if task is TaskChoice.GENERATE:
        raise LoadError("--task generate: this model is an encoder, which generates no text")
    pooled: Embedding | Reranking
    if task is not TaskChoice.RERANK:
        pooled = _embedding(checkpoint, pipeline, weights, hidden, Pooling.MEAN)
    elif classifier and _classifies(checkpoint.config):
        _require_one_label(checkpoint.config)
        pooling, logit = classifier(Input(hidden.width))
        pooled = _reranking(checkpoint, pipeline, (pooling,), logit)
    else:
        pooled = _scored_by_modules(checkpoint, pipeline, weights, hidden)
    return _model(checkpoint, pipeline, weights, Plan(hidden), pooled, config, positions)


def decoder(checkpoint: Checkpoint, weights: Weights, hidden: Op, config: Config) -> Model:
    """As a reranker it reads a prompt that asks about the pair, and its next token is the score."""
    # Such code, as in stella and gte-Qwen2, changes the mask and leaves every tensor as it was.
    own_code = any(name.startswith("AutoModel") for name in config.section("auto_map").values)
    if own_code and "is_causal" not in config:
        raise config.error(
            "auto_map",
            "names the model's own code, which Shunter never runs, and in which a token may see "
            'later ones. If you know that none does, add "is_causal": true',
        )
    unsaid = checkpoint.task is TaskChoice.AUTO and checkpoint.gguf
    if unsaid and config.text("model_type") == "qwen2":
        raise LoadError(
            f"{checkpoint.path} does not say whether a token may see later ones, as it does in "
            "stella and gte-Qwen2, which Shunter cannot run. If none does, add --task embed"
        )
    pipeline, plan = _pipeline(checkpoint), Plan(hidden)
    pooled: Embedding | Reranking
    if task_of(checkpoint) is TaskChoice.EMBED:
        usual = Pooling.MEAN if plan.bidirectional else Pooling.LAST
        pooled = _embedding(checkpoint, pipeline, weights, hidden, usual)
    elif "Pooling" in pipeline:
        pooled = _scored_by_modules(checkpoint, pipeline, weights, hidden)
    else:
        logit = _verdict(checkpoint, pipeline, weights, plan)
        pooled = replace(_reranking(checkpoint, pipeline, (Pooling.LAST,), logit), prompted=True)
    weights.skip("lm_head.*")
    return _model(checkpoint, pipeline, weights, plan, pooled, config, context_length(config))


def _pipeline(checkpoint: Checkpoint) -> Pipeline:
    return modules.from_gguf(checkpoint.gguf) if checkpoint.gguf else checkpoint.pipeline


def _classifies(config: Config) -> bool:
    return any(name.endswith(CLASSIFIES) for name in config.list_of(str, "architectures", []))


def _require_one_label(config: Config) -> None:
    if (labels := len(config.section("id2label").values) or config.count("num_labels", 2)) != 1:
        raise config.error("id2label", f"has {labels} labels, and a reranker has one")


def _embedding(
    checkpoint: Checkpoint, pipeline: Pipeline, weights: Weights, hidden: Op, usual: Pooling
) -> Embedding:
    if "message" in (modalities := pipeline.transformer.section("modality_config")):
        raise modalities.error("message", "puts texts in a chat template, which Shunter does not")
    rest = list(pipeline.modules)
    config = rest.pop(0).config if rest and rest[0].kind == "Pooling" else None
    if checkpoint.pooling:
        pooling: tuple[Pooling, ...] = (checkpoint.pooling,)
    elif config:
        pooling = modules.pooling_modes(config)
    elif checkpoint.gguf and usual is Pooling.MEAN:  # Half of all encoders would be wrong.
        raise LoadError(
            f"{checkpoint.path} does not say how to pool a text's tokens: add --pooling mean or "
            "--pooling cls, as the model's card says"
        )
    else:
        pooling = (usual,)
        log.warning("The model does not say how to pool its tokens, so --pooling is %s", usual)
    if normalises := bool(rest) and rest[-1].kind == "Normalize":
        rest.pop()
    vector = modules.apply(rest, Input(len(pooling) * hidden.width), weights)
    return Embedding(
        pooling,
        Plan(vector),
        _prompts(pipeline),
        normalises=normalises,
        pools_prompt=(config or Config()).flag("include_prompt", True),
        dimensions=pipeline.settings.count("truncate_dim", vector.width, most=vector.width),
    )


def _scored_by_modules(
    checkpoint: Checkpoint, pipeline: Pipeline, weights: Weights, hidden: Op
) -> Reranking:
    if pipeline.modules and pipeline.modules[0].kind == "Pooling" and not checkpoint.gguf:
        pooling = modules.pooling_modes(pipeline.modules[0].config)
        rest = [module for module in pipeline.modules[1:] if module.kind != "Normalize"]
        logit = modules.apply(rest, Input(len(pooling) * hidden.width), weights)
        if logit.width == 1:
            return _reranking(checkpoint, pipeline, pooling, logit)
    raise LoadError("This model has no head that scores a pair of texts, so it cannot rerank")


def _reranking(
    checkpoint: Checkpoint, pipeline: Pipeline, pooling: tuple[Pooling, ...], logit: Op
) -> Reranking:
    stored = checkpoint.gguf and checkpoint.gguf.metadata.text("tokenizer.chat_template.rerank", "")
    return Reranking(pooling, Plan(logit), _prompts(pipeline), template=stored or None)


def _verdict(checkpoint: Checkpoint, pipeline: Pipeline, weights: Weights, plan: Plan) -> Op:
    """The logit of "yes", less that of "no"."""
    config, x = checkpoint.config, Input(plan.hidden.width)
    if not _classifies(config):
        assert isinstance(plan.source, Embed)
        head = plan.source.table
        if "lm_head.weight" in weights or not config.flag("tie_word_embeddings", True):
            head = weights.take("lm_head.weight", *head.shape)
        answers = _answers(checkpoint, pipeline, plan.vocab_size)
    elif config.list_of(str, "classifier_labels", []) == ["yes", "no"]:
        head, answers = weights.take("score.weight", 2, x.width), [0, 1]
    else:
        _require_one_label(config)
        head, answers = weights.take("score.weight", 1, x.width), [0]
    yes, *no = (Linear(x, modules.in_floats(head.rows(row, row + 1))) for row in answers)
    return yes + no[0] * -1.0 if no else yes


def _answers(checkpoint: Checkpoint, pipeline: Pipeline, vocab_size: int) -> list[int]:
    if module := next((each for each in pipeline.modules if each.kind == "LogitScore"), None):
        keys = ["true_token_id", *["false_token_id"] * ("false_token_id" in module.config)]
        return [module.config.count(key, least=0, most=vocab_size - 1) for key in keys]
    ids = map(checkpoint.vocabulary().tokenizer.token_to_id, ("yes", "no"))
    if len(known := [each for each in ids if each is not None and each < vocab_size]) < 2:
        raise LoadError('This model has no tokens for "yes" and "no", so it cannot rerank')
    return known


def _prompts(pipeline: Pipeline) -> Prompts:
    settings, key = pipeline.settings, "default_prompt_name"
    listed = settings.section("prompts")
    prompts = {name: listed.text(name, "") for name in listed.values}
    default = settings.choice(key, prompts) if key in settings else ""
    return Prompts(prompts, default)


def _model(
    checkpoint: Checkpoint,
    pipeline: Pipeline,
    weights: Weights,
    plan: Plan,
    task: Embedding | Reranking,
    config: Config,
    positions: int,
) -> Model:
    pipeline.settings.only("model_type", "SentenceTransformer", "CrossEncoder")
    for key in "processing_kwargs", "query_length", "document_length", "query_expansion":
        pipeline.transformer.only(key, {})
    window = positions if checkpoint.max_model_len else _trained_window(checkpoint, positions)
    card = ModelCard(architecture=task.name, details=dimensions(config, plan))
    return Model(plan, window, weights.parameter_count, task, card)


def _trained_window(checkpoint: Checkpoint, positions: int) -> int:
    """Many a model has more positions than it was tuned on. Only `--max-model-len` opens those."""
    if not checkpoint.path.is_dir():
        return positions
    tokenizer = Config.read(checkpoint.path / "tokenizer_config.json", optional=True)
    # A tokenizer without a limit stores 1e30.
    stated = tokenizer.values.get("model_max_length")
    usual = stated if type(stated) is int and 0 < stated <= MAX_COUNT else positions
    return min(positions, checkpoint.pipeline.transformer.count("max_seq_length", usual))

import numpy as np
from transformers import AutoTokenizer

from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.models import build_model
from tests.support.models import CONFIGS, DATA, tiny_model
from tests.support.writing import write_checkpoint


def values(checkpoint):
    return np.concatenate([each.floats().ravel() for each in build_model(checkpoint).plan.tensors])


def test_seed_decides_the_weights_and_the_digest():
    first, again, other = (dummy_checkpoint(CONFIGS["llama"], seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(values(first), values(again))
    assert (values(first) != values(other)).mean() > 0.9
    assert first.digest() == again.digest() != other.digest()


def test_written_folder_holds_the_same_model(tmp_path):
    checkpoint = dummy_checkpoint(DATA / "token-routed" / "tiny-tr-hash" / "config.json")
    made = values(checkpoint)
    write_checkpoint(checkpoint, tmp_path)
    np.testing.assert_array_equal(values(open_checkpoint(tmp_path)), made)


def test_routes_are_balanced_and_differ_for_each_token():
    for layer in build_model(dummy_checkpoint("tr-moe-306")).plan.expert_layers:
        first, second = layer.route.table.read()
        assert np.bincount(first).tolist() == [8000] * 4
        assert (first != second).all()


def test_transformers_can_use_the_dummy_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("llama"))
    text = "any text at all, 日本語 too\n"
    assert len(tokenizer) == CONFIGS["llama"]["vocab_size"]
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_release_with_a_tower_gets_the_vocabulary_of_its_text_model():
    checkpoint = dummy_checkpoint({"model_type": "mistral3", "text_config": CONFIGS["ministral3"]})
    assert checkpoint.vocabulary().tokenizer.get_vocab_size() == CONFIGS["ministral3"]["vocab_size"]

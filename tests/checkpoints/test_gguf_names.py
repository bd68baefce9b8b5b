"""Choices among files that are named as their publishers name them."""

import pytest

from shunter.checkpoints.gguf_names import find_models, find_projectors, labelled, projectors_for


def files(pattern, labels, *others):
    return [pattern.format(label) for label in labels.split()] + [*others, "README.md"]


SHARDS = [
    f"{label}/Big-{label}-0000{number}-of-00002.gguf"
    for label in ("BF16", "Q4_K_M", "UD-Q4_K_XL")
    for number in (2, 1)
]
UNSLOTH = files(
    "M-9B-{}.gguf",
    "BF16 Q4_K_M Q4_K_S UD-Q4_K_M UD-Q4_K_XL UD-IQ2_M Q8_0",
    *("mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "imatrix_unsloth.gguf_file"),
    *("MTP/M-9B-Q4_0-MTP.gguf", "MTP/M-9B-F16-MTP.gguf", "mtp-M-9B.gguf", "config.json"),
)
BARTOWSKI = files(
    "Org_M-{}.gguf",
    "IQ4_XS Q4_0 Q4_0_4_4 Q4_K_L Q4_K_M Q6_K Q6_K_L bf16 imatrix",
    *("mmproj-Org_M-bf16.gguf", "mmproj-Org_M-f16.gguf"),
)
GGML_ORG = files(
    "{}.gguf",
    "M-it-Q8_0 M-it-BF16 mtp-M-it-Q4_0 mtp-M-it-Q8_0 eagle3-M-it-Q4_K_M dflash-M-it-Q4_K_M "
    "dspark-M-it-Q4_K_M imatrix mmproj-M-it-Q8_0",
)
THE_BLOKE = files("m-7b-v0.2.{}.gguf", "Q2_K Q4_0 Q4_K_M Q4_K_S Q5_K_M Q8_0", "config.json")
MRADERMACHER = files("M-8B.{}.gguf", "i1-IQ1_S i1-Q4_K_M i1-Q6_K imatrix mmproj-Q8_0 mmproj-f16")
QWEN = files("m2.5-7b-{}.gguf", "q2_k q4_k_m-00001-of-00002 q4_k_m-00002-of-00002 fp16")
LM_STUDIO = files("M-4b-{}.gguf", "Q3_K_L Q4_K_M Q6_K Q8_0", "mmproj-model-f16.gguf")
LIQUID = files("{}M-Audio-Q4_0.gguf", "mmproj- vocoder- tokenizer-", "M-Audio-Q8_0.gguf")
WITH_DRAFTS = files("M-27B-{}.gguf", "Q8_0 noMTP-Q8_0 draft-Q4_0 DFlash2-IQ4_XS LoRA-F16")
WITH_MTP = files("M-27B-{}.gguf", "IQ3_S IQ3_S-mtp IQ2_S-mtp Q4_K_M MTP-Q4_K_M MTP-Q6_K")


@pytest.mark.parametrize(
    ("names", "default"),
    [
        (UNSLOTH, "M-9B-Q4_K_M.gguf"),
        (SHARDS, "Q4_K_M/Big-Q4_K_M-00001-of-00002.gguf"),
        (files("M-{}.gguf", "UD-IQ1_S UD-Q4_K_XL UD-Q8_K_XL BF16"), "M-UD-Q4_K_XL.gguf"),
        (BARTOWSKI, "Org_M-Q4_K_M.gguf"),
        (GGML_ORG, "M-it-Q8_0.gguf"),
        (files("m-20b-{}.gguf", "F16 mxfp4"), "m-20b-mxfp4.gguf"),
        (THE_BLOKE, "m-7b-v0.2.Q4_K_M.gguf"),
        (MRADERMACHER, "M-8B.i1-Q4_K_M.gguf"),
        (QWEN, "m2.5-7b-q4_k_m-00001-of-00002.gguf"),
        (LM_STUDIO, "M-4b-Q4_K_M.gguf"),
        (LIQUID, "M-Audio-Q8_0.gguf"),
        (WITH_DRAFTS, "M-27B-Q8_0.gguf"),
        (WITH_MTP, "M-27B-Q4_K_M.gguf"),
        (files("M-{}.gguf", "F32 UD-IQ1_S Q2_K UD-IQ3_XXS"), "M-UD-IQ3_XXS.gguf"),
        (files("M-{}.gguf", "F32 NVFP4 TQ1_0"), "M-NVFP4.gguf"),
        (["m.Q4_K_M.GGUF", "m.Q8_0.gguf"], "m.Q4_K_M.GGUF"),
        (["._model.gguf", "my-own-model.gguf"], "my-own-model.gguf"),
    ],
)
def test_default_is_the_model_nearest_to_four_bits(names, default):
    assert find_models(names)[0] == find_models(names[::-1])[0] == default


@pytest.mark.parametrize(
    ("names", "label", "chosen"),
    [
        (UNSLOTH, "q4_k_m", "M-9B-Q4_K_M.gguf"),
        (UNSLOTH, "UD-Q4_K_M", "M-9B-UD-Q4_K_M.gguf"),
        (UNSLOTH, "IQ2_M", "M-9B-UD-IQ2_M.gguf"),
        (UNSLOTH, "M-9B-Q8_0.gguf", "M-9B-Q8_0.gguf"),
        (UNSLOTH, "Q4_K", None),
        (SHARDS, "BF16", "BF16/Big-BF16-00001-of-00002.gguf"),
        (["Q6_K/model-00001-of-00002.gguf"], "Q6_K", "Q6_K/model-00001-of-00002.gguf"),
        (BARTOWSKI, "Q6_K", "Org_M-Q6_K.gguf"),
        (BARTOWSKI, "F16", None),
        (THE_BLOKE, "Q4_0", "m-7b-v0.2.Q4_0.gguf"),
        (MRADERMACHER, "Q6_K", "M-8B.i1-Q6_K.gguf"),
        (MRADERMACHER, "i1-Q6_K", "M-8B.i1-Q6_K.gguf"),
        (QWEN, "Q2_K", "m2.5-7b-q2_k.gguf"),
        (WITH_MTP, "IQ3_S", "M-27B-IQ3_S.gguf"),
        (WITH_MTP, "IQ2_S", "M-27B-IQ2_S-mtp.gguf"),
        (WITH_MTP, "Q6_K", "M-27B-MTP-Q6_K.gguf"),
        (["m-qat-q4_0-Q8_0.gguf", "m-qat-q4_0-unquantized.BF16.gguf"], "Q4_0", None),
    ],
)
def test_label_picks_one_file(names, label, chosen):
    assert next(iter(labelled(find_models(names), label)), None) == chosen


@pytest.mark.parametrize(
    ("names", "count"),
    [(UNSLOTH, 7), (BARTOWSKI, 8), (GGML_ORG, 2), (MRADERMACHER, 3), (LIQUID, 1), (WITH_DRAFTS, 2)],
)
def test_sidecars_are_not_models(names, count):
    assert len(find_models(names)) == count


@pytest.mark.parametrize(
    "model",
    [
        "M-MTP-Q4_0",
        "Draft-Writer-Q4_0",
        "M-DRAFT-0.6B-Q4_0",
        "M-lora-merged.Q4_0",
        "M-Q4_0-imatrix",
    ],
)
def test_model_with_a_sidecars_word_in_its_name_is_a_model(model):
    sidecars = [f"mtp-{model}.gguf", f"mmproj-{model}.gguf", "imatrix.gguf"]
    assert find_models([*sidecars, f"{model}.gguf"]) == [f"{model}.gguf"]


@pytest.mark.parametrize(
    ("names", "projector"),
    [
        (UNSLOTH, "mmproj-F16.gguf"),
        ([*SHARDS, "mmproj-BF16.gguf"], "mmproj-BF16.gguf"),
        (BARTOWSKI, "mmproj-Org_M-f16.gguf"),
        (GGML_ORG, "mmproj-M-it-Q8_0.gguf"),
        (MRADERMACHER, "M-8B.mmproj-f16.gguf"),
        (LM_STUDIO, "mmproj-model-f16.gguf"),
        (["a-Q8_0.gguf", "mmproj-b-f16.gguf", "mmproj-a-Q8_0.gguf"], "mmproj-a-Q8_0.gguf"),
        (["a-Q8_0.gguf", "mmproj-b-f16.gguf", "mmproj-c-f16.gguf"], None),
        (["a/m-Q8_0.gguf", "b/mmproj-f16.gguf"], None),
    ],
)
def test_projector_is_the_models_own_at_sixteen_bits(names, projector):
    own = projectors_for(find_models(names)[0], find_projectors(names))
    assert next(iter(own), None) == projector

"""Merged models and GGUF files. test_other_programs.py gives them to their readers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tiny_models as tiny
import tiny_tokenizers
import tokenizers
import transformers

import vkcompute as vkc
from vkcompute import lm

pytestmark = pytest.mark.any_driver


def test_a_merged_model_has_its_bases_own_files(tmp_path):
    base = tiny.as_transformers_4_wrote_it(tiny.save(tmp_path / "base", rope_theta=1e5))
    (base / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    model, tokenizer = lm.load(base, "cpu")
    lm.save_merged(lm.add_lora(model), tokenizer, tmp_path / "merged")
    assert {x.name for x in base.iterdir()} == {x.name for x in (tmp_path / "merged").iterdir()}
    for path in base.glob("*.json"):
        assert json.loads((tmp_path / "merged" / path.name).read_text()) == json.loads(
            path.read_text()
        )
    tokenizer.add_tokens(["<new>"])
    model.config.max_position_embeddings = 99
    lm.save_merged(model, tokenizer, tmp_path / "merged")
    again, tokenizer = lm.load(tmp_path / "merged", "cpu")
    assert (again.config.max_position_embeddings, tokenizer("<new>").input_ids) == (99, [259])


def test_a_merged_model_lists_the_tokenizers_end(tmp_path):
    base = tiny.save(tmp_path / "base", template=None, eos_token_id=0)
    lm.save_merged(*lm.load(base, "cpu"), tmp_path / "merged")
    assert tiny.theirs(tmp_path / "merged").generation_config.eos_token_id == [0, 2]


def test_named_templates_can_be_saved_again_and_replaced(tmp_path):
    templates = dict(default=tiny.CHATML, tool_use=f"T{tiny.CHATML}")
    model, tokenizer = lm.load(tiny.save(tmp_path / "base", template=templates), "cpu")
    for template in (templates, templates, tiny.CHATML):
        tokenizer.chat_template = template
        lm.save_merged(model, tokenizer, tmp_path / "merged")
        assert (
            transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template
            == template
        )


def test_a_model_may_have_only_sentencepieces_own_file(tmp_path):
    import sentencepiece

    folder = tiny.save(tmp_path / "base", vocab_size=400)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny_tokenizers.TEXT.splitlines()),
            model_writer=file,
            vocab_size=400,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
            normalization_rule_name="identity",
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    lm.save_merged(*lm.load(folder, "cpu"), tmp_path / "merged")
    model, tokenizer = lm.load(tmp_path / "merged", "cpu")
    assert tokenizer("the object", add_special_tokens=False).input_ids == theirs.encode(
        "the object"
    )
    lm.save_gguf(model, tokenizer, tmp_path / "a.gguf")
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["tokenizer.ggml.model"].contents() == "llama"


@pytest.mark.parametrize(
    ("quantize", "types", "error"),
    [(None, "F16 F16 F16", 1e-3), ("q8_0", "Q8_0 Q8_0 F16", 0.01), ("Q4_0", "Q8_0 Q4_0 F16", 0.1)],
)
def test_a_gguf_file_has_the_weights_in_the_chosen_type(model, tmp_path, quantize, types, error):
    lm.save_gguf(*lm.load(model, "cpu"), tmp_path / "a.gguf", quantize)
    reader, theirs = gguf.GGUFReader(tmp_path / "a.gguf"), tiny.theirs(model).model
    tensors, mlp = {x.name: x for x in reader.tensors}, theirs.layers[1].mlp
    # The last one's rows are no multiple of 32.
    layers = {
        "token_embd": theirs.embed_tokens,
        "blk.1.ffn_up": mlp.up_proj,
        "blk.1.ffn_down": mlp.down_proj,
    }
    for (name, layer), type_ in zip(layers.items(), types.split(), strict=True):
        tensor = tensors[f"{name}.weight"]
        assert tensor.tensor_type.name == type_
        np.testing.assert_allclose(
            gguf.dequantize(tensor.data, tensor.tensor_type), layer.weight.detach(), atol=error
        )
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.CHATML
    assert reader.fields["tokenizer.ggml.eos_token_id"].contents() == 2


def split_on_commas(inner):
    steps = [
        tokenizers.pre_tokenizers.Split(tokenizers.Regex(",+"), "isolated"),
        inner.pre_tokenizer,
    ]
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (split_on_commas, r"pre-tokenizer ,\+"),
        (
            lambda x: setattr(x, "normalizer", tokenizers.normalizers.Lowercase()),
            "normalizer Lowercase",
        ),
        (lambda x: setattr(x.pre_tokenizer, "add_prefix_space", True), "add_prefix_space"),
        (lambda x: setattr(x, "model", tokenizers.models.Unigram([("a", 0)], 0)), "Unigram"),
        (
            lambda x: x.add_tokens([tokenizers.AddedToken("user", rstrip=True)]),
            "rstrip on its token user",
        ),
        (
            lambda x: setattr(x, "pre_tokenizer", tokenizers.pre_tokenizers.Metaspace(split=False)),
            "byte_fallback",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(
    model, tmp_path, change, message
):
    loaded, tokenizer = lm.load(model, "cpu")
    change(tokenizer.backend_tokenizer)
    with pytest.raises(vkc.Error, match=message):
        lm.save_gguf(loaded, tokenizer, tmp_path / "a.gguf")
    assert not [*tmp_path.iterdir()]


def test_export_overwrites_nothing_and_leaves_no_part(command, model, tmp_path):
    (tmp_path / "old.gguf").write_text("mine")
    assert "new file" in command("export", model, "--out", "old.gguf", status=1)
    folder = shutil.copytree(tiny.save(tmp_path / "gpt2", "gpt2"), tmp_path / "exact")
    tiny.edit_json(folder / "config.json", activation_function="gelu")
    assert "exact gelu" in command("export", folder, "--out", "new.gguf", status=1)
    loaded, tokenizer = lm.load(model, "cpu")
    loaded.model.layers[1].mlp.up_proj.weight.data.write(1e6)
    with pytest.raises(vkc.Error, match="too large for float16"):
        lm.save_gguf(loaded, tokenizer, "old.gguf")
    assert {x.name: x.read_text() for x in tmp_path.rglob("*.gguf")} == {"old.gguf": "mine"}

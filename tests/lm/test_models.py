"""Language models, against transformers and peft."""

import shutil

import peft
import pytest
import tiny_models as tiny
import torch
from autodiff import assert_near
from helpers import slow
from huggingface_hub import errors

import vkcompute as vkc
from vkcompute import lm, nn, optim
from vkcompute.lm import _files, _loading
from vkcompute.lm._export import merged

pytestmark = pytest.mark.any_driver


@pytest.fixture
def folder(tmp_path_factory, family):
    return tiny.shared(tmp_path_factory, family)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ten_lora_steps_have_pefts_losses(compute, folder, tmp_path):
    model, _ = lm.load(folder, compute)
    lm.save_adapter(lm.add_lora(model, rank=4, alpha=8), tmp_path)
    theirs = peft.PeftModel.from_pretrained(tiny.theirs(folder), tmp_path, is_trainable=True).eval()
    trained = [[p for p in m.parameters() if p.requires_grad] for m in (model, theirs)]
    assert sum(p.size for p in trained[0]) == sum(p.numel() for p in trained[1])
    ours, reference = optim.AdamW(trained[0], 0.01), torch.optim.AdamW(trained[1], 0.01)

    @compute.capture
    def step(ids):
        ours.zero_grad()
        (loss := model.loss(ids, ids)).backward()
        ours.step()
        return loss

    for number in range(10):
        ids = tiny.tokens(seed=number % 2)
        reference.zero_grad()
        (loss := theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss).backward()
        reference.step()
        assert abs(float(step(ids)) - loss.item()) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("qwen3", dict(use_rslora=True, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)),
        ("llama3", dict(rank_pattern={"up_proj": 2}, alpha_pattern={"1.mlp.up_proj": 3})),
        ("mistral", dict(target_modules=["o_proj"], layers_to_transform=[1])),
    ],
)
def test_adapters_travel_both_ways_and_merge(folder, settings, tmp_path, monkeypatch):
    theirs, ids = tiny.with_peft(folder, **settings), tiny.tokens()
    theirs.save_pretrained(tmp_path / "peft")
    expected = tiny.logits(theirs, ids)
    model, tokenizer = lm.load(folder, "cpu", adapter=tmp_path / "peft")
    assert_near(model(ids), expected)
    lm.save_adapter(model, tmp_path / "ours")
    back = peft.PeftModel.from_pretrained(tiny.theirs(folder), tmp_path / "ours")
    assert_near(tiny.logits(back, ids).numpy(), expected)
    for shard_bytes in (10**9, 20_000):  # The second must not leave the first one's file.
        monkeypatch.setattr(merged, "_SHARD_BYTES", shard_bytes)
        lm.save_merged(model, tokenizer, tmp_path / "merged")
        assert_near(tiny.logits(tiny.theirs(tmp_path / "merged"), ids).numpy(), expected)
        assert_near(lm.load(tmp_path / "merged", "cpu")[0](ids), expected)
    assert not (tmp_path / "merged/model.safetensors").exists()
    with pytest.raises(ValueError, match="a folder each"):
        lm.save_merged(model, tokenizer, tmp_path / "ours")


@pytest.mark.parametrize("family", ["qwen2", slow("gpt2")])
def test_a_quantized_model_is_the_model_of_its_rounded_weights(compute, folder, tmp_path):
    tiny.with_peft(folder).save_pretrained(tmp_path / "adapter")
    model, tokenizer = lm.load(folder, compute, "nf4", tmp_path / "adapter")
    theirs, ids = tiny.with_peft(folder), tiny.tokens()
    for name, parameter in theirs.named_parameters():
        if name.endswith("base_layer.weight"):
            weight = parameter.data.T if "transformer" in name else parameter.data
            weight[:] = torch.tensor(nn.LinearNF4(weight.numpy()).dequantize())
    assert_near(model(ids), expected := tiny.logits(theirs, ids))
    lm.save_merged(model, tokenizer, tmp_path / "merged")
    assert_near(tiny.logits(tiny.theirs(tmp_path / "merged"), ids).numpy(), expected)


def test_shards_come_from_the_hub_and_keep_their_16_bits(compute, tmp_path, monkeypatch):
    folder, asked = tiny.save(tmp_path, dtype="bfloat16", shard="20KB"), []

    def download(repository, name):
        asked.append(name)
        if not (folder / name).exists():
            raise errors.RemoteEntryNotFoundError.__new__(errors.RemoteEntryNotFoundError)
        return folder / name

    monkeypatch.setattr(_files, "hf_hub_download", download)
    monkeypatch.setattr(
        _loading.AutoTokenizer, "from_pretrained", lambda *_, **__: tiny.new_tokenizer()
    )
    compute.reset_peak()
    before = compute.stats().bytes_allocated
    (model, _), ids = lm.load("someone/tiny", compute), tiny.tokens()
    assert {p.dtype.name for p in model.parameters()} == {"bfloat16"}
    assert compute.stats().peak_bytes - before < 2.2 * sum(p.size for p in model.parameters())
    assert sum("-of-" in name for name in asked) > 1
    assert_near(model(ids), tiny.logits(tiny.theirs(folder), ids))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="gemma"), "model_type is 'gemma'.*gemma2.*through torch"),
        (dict(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (dict(hidden_act="relu"), "hidden_act"),
        (dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)), "dynamic"),
        (dict(quantization_config=dict(load_in_4bit=True)), "bitsandbytes fp4"),
        (dict(quantization_config=dict(quant_method="gptq")), "quantization_config"),
        (dict(auto_map=dict(AutoModel="modeling.Own")), "auto_map"),
        (dict(intermediate_size=64), r"has shape \(.*48.*config.json"),
        (dict(num_hidden_layers=1), "layers.1.*no weight of this model"),
        (dict(tie_word_embeddings=False), "lacks 1 weights, such as lm_head.weight"),
        (dict(hidden_size="wide"), "wrong setting"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path_factory, tmp_path, changes, message):
    folder = shutil.copytree(tiny.shared(tmp_path_factory, "llama"), tmp_path / "model")
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        lm.load(folder, "cpu")


@pytest.mark.parametrize("family", ["mistral"])
def test_wrong_files_adapters_and_arguments_are_named(folder, tmp_path):
    copy, adapter = shutil.copytree(folder, tmp_path / "model"), tmp_path / "adapter"
    weights, config = copy / "model.safetensors", adapter / "adapter_config.json"
    tiny.with_peft(folder).save_pretrained(adapter)
    for damage, message in [
        (
            lambda: tiny.edit_json(copy / "config.json", tie_word_embeddings=True),
            "different weights",
        ),
        (lambda: weights.write_bytes(weights.read_bytes()[:-9]), "damaged"),
        (lambda: weights.rename(copy / "pytorch_model.bin"), "pickle"),
        (lambda: tiny.edit_json(config, r=5), "does not fit this model"),
        (lambda: tiny.edit_json(config, use_dora=True), "use_dora"),
        (lambda: tiny.edit_json(config, init_lora_weights="pissa"), "pissa"),
        (lambda: shutil.rmtree(adapter), "no folder"),
    ]:
        damage()
        with pytest.raises(vkc.Error, match=message):
            lm.load(copy, "cpu", adapter=adapter)
    tiny.with_peft(folder).save_pretrained(adapter)
    (copy / "tokenizer.json").unlink()
    model, tokenizer = lm.load(folder, "cpu")
    for call, message in [
        (lambda: lm.load(adapter, adapter=adapter), "cannot take another"),
        (lambda: lm.load(copy), "no tokenizer.json"),
        (lambda: lm.load(tmp_path / "absent"), "no folder"),
        (lambda: lm.load(folder, quantize="int4"), "nf4"),
        (lambda: lm.add_lora(model, targets=["query"]), "q_proj, k_proj"),
        (lambda: lm.add_lora(model, rank=0), "rank"),
        (lambda: lm.save_adapter(model, tmp_path), "no adapter"),
        (lambda: model([1, 2]), r"\(batch, length\)"),
        (lambda: model.loss([[1, 2]], [[1]]), "labels have shape"),
        (lambda: lm.generate(model, tokenizer, ""), "0 tokens"),
        (lambda: lm.generate(model, tokenizer, ["Hi"]), "must be text, or a list"),
        (lambda: lm.generate(model, tokenizer, "Hi", top_p=0), "top_p"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert all(p.requires_grad for p in model.parameters())


def test_an_adapter_for_another_model_is_noticed(tmp_path_factory, tmp_path, caplog):
    model = lm.add_lora(lm.load(tiny.shared(tmp_path_factory, "llama"), "cpu")[0])
    (tmp_path / "chat_template.jinja").write_text("of an earlier adapter")
    lm.save_adapter(model, tmp_path)
    assert (
        lm.load(tiny.save(tmp_path / "twin"), "cpu", adapter=tmp_path)[1].chat_template
        == tiny.CHATML
    )
    assert "was trained on" in caplog.text
    with pytest.raises(ValueError, match=r"lacks model\.layers\.2"):
        lm.load(tiny.save(tmp_path / "deep", num_hidden_layers=3), "cpu", adapter=tmp_path)


def test_a_continuation_keeps_its_space_and_an_answer_ends_with_its_turn(
    tmp_path_factory, tmp_path, monkeypatch
):
    model, tokenizer = lm.load(tiny.shared(tmp_path_factory, "llama"), "cpu")
    monkeypatch.setattr(lm._generation.Generator, "_tokens", lambda *_: iter([[100], [1], [100]]))
    assert lm.generate(model, tiny.sentencepiece_tokenizer(), "is") == " 1 1"
    tokenizer.chat_template = tiny.CHATML.replace("im_end", "im_start")  # which is token 1
    assert len(lm.generate(model, tokenizer, [dict(role="user", content="Hi")])) == 1
    lm.save_merged(model, tokenizer, tmp_path)
    assert tiny.theirs(tmp_path).generation_config.eos_token_id == [2, 1]


def test_the_environment_replaces_the_default_device(gpu, tmp_path_factory, monkeypatch):
    folder = tiny.shared(tmp_path_factory, "gpt2")
    monkeypatch.setenv("VKCOMPUTE_DEVICE", "cpu")
    assert lm.load(folder)[0].compute.device == "cpu"
    assert lm.load(folder, gpu.device)[0].compute.device == gpu.device

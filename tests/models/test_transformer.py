import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from dp_sweeps.models.transformer import Transformer
from dp_sweeps.spec.shape import PAPER_SIZES, shape_named
from dp_sweeps.tasks.objectives import Batch
from tests import tiny

variants = pytest.mark.parametrize("variant", ["bert", "rotary", "decoder"])


@variants
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", [*PAPER_SIZES, "3x96", "1x20h5"])
def test_the_specs_parameter_count_is_the_models(name, variant, tied):
    shape = shape_named(name, variant, tied=tied)
    with torch.device("meta"):
        assert len(Transformer(shape, "meta").values) == shape.params


@variants
@pytest.mark.parametrize("tied", [True, False])
def test_a_stock_hugging_face_class_gives_the_same_logits(variant, tied, tmp_path):
    model = tiny.model(tiny.shape(variant, tied=tied))
    ids, attend, _, _ = tiny.batch(model.shape)
    everywhere = torch.arange(model.shape.seq_len).expand_as(ids)
    ours = tiny.logits(model, Batch(ids, attend, everywhere, ids))

    model.hugging_face(tiny.SPECIAL).save_pretrained(tmp_path)
    auto = AutoModelForCausalLM if model.shape.causal else AutoModelForMaskedLM
    theirs, loading = auto.from_pretrained(tmp_path, output_loading_info=True)
    classes = {"bert": "BertForMaskedLM", "rotary": "EsmForMaskedLM", "decoder": "GPTNeoXForCausalLM"}
    assert type(theirs).__name__ == classes[variant]
    assert not any(loading.values())
    assert not attend.all()
    torch.testing.assert_close(
        theirs(ids, attention_mask=attend).logits[attend], ours[attend], rtol=0, atol=2e-5
    )


def test_the_seed_alone_decides_the_start():
    used = tiny.model(tiny.shape("rotary"))
    assert torch.equal(used.initialise(3).values, Transformer(used.shape).initialise(3).values)
    assert not torch.equal(used.values, Transformer(used.shape).initialise(4).values)

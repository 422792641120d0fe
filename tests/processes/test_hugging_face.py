"""Hugging Face's models survive the codec. Importing the library takes many seconds."""

import msgspec
import pytest
import torch
from formats.stored_values import FOLDER

from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.decoder import load
from convoyfl.protocol.messages import Packed


@pytest.mark.filterwarnings("ignore")
def test_hugging_face_models_travel(trip):
    import peft
    import transformers

    small = {"vocab_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(**small))
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**small))
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**small, intermediate_size=8))
    tokens = torch.tensor([[1, 2, 3]])
    for model in (bert, gpt, peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM"))):
        expected = model.eval()(tokens, output_hidden_states=True).logits
        assert torch.equal(trip(model)(tokens).logits, expected)
    back = trip(gpt)
    assert back.lm_head.weight is back.transformer.wte.weight
    optimizer = torch.optim.AdamW(bert.parameters())
    assert (
        trip(transformers.get_linear_schedule_with_warmup(optimizer, 2, 9)).lr_lambdas[0](1) == 0.5
    )


@pytest.mark.filterwarnings("ignore")
def test_the_hooks_of_gradient_checkpointing_can_be_removed_after_the_trip(trip):
    from flows.libraries.torch_values import checkpointed_dora

    back = trip(checkpointed_dora()[0])
    assert back.get_input_embeddings()._forward_hooks
    handle = back.get_base_model()._require_grads_hook
    assert handle.hooks_dict_ref() is back.get_input_embeddings()._forward_hooks


def test_a_kernel_function_of_format_1_opens(vocabulary):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    packed = msgspec.msgpack.decode((FOLDER / "kernel.msgpack").read_bytes(), type=Packed)
    found = load(packed, BlobStore(FOLDER, at_node=False), vocabulary())["x"]
    assert type(found) is type(apply_rotary_pos_emb) and found is not apply_rotary_pos_emb

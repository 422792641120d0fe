"""A kept Trainer with LoRA, a `datasets` table and a fast tokenizer, and a TensorBoard writer."""

import datasets
import peft
import tokenizers
import transformers
from torch.utils.tensorboard import SummaryWriter

from convoyfl import rebuilt

WORDS = ["[PAD]", "[UNK]", "[MASK]", *"abcdefghijklm"]


def build():
    transformers.set_seed(0)
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="[PAD]", mask_token="[MASK]"
    )
    texts = [" ".join(WORDS[3 + at % 5 : 10 + at % 6]) for at in range(16)]
    rows = datasets.Dataset.from_dict({"text": texts}).map(
        lambda row: tokenizer(row["text"]), remove_columns="text"
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_attention_heads=1, **sizes)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["query", "value"])
    model = peft.get_peft_model(transformers.BertForMaskedLM(config), lora)
    arguments = transformers.TrainingArguments(
        "out", max_steps=3, learning_rate=0.01, save_strategy="no", use_cpu=True, logging_steps=1
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=4)
    return {"trainer": transformers.Trainer(model, arguments, collator, rows)}


def step(flow):
    if flow.round == 1:
        flow._writer = rebuilt(SummaryWriter, "logs")
    model = flow.trainer.model
    if getattr(flow, "weights", None):
        peft.set_peft_model_state_dict(model, flow.weights)
    loss = flow.trainer.train().training_loss
    flow._writer.add_scalar("loss", loss, flow.round)
    return peft.get_peft_model_state_dict(model), loss

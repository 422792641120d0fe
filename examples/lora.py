"""LoRA fine-tuning of a Hugging Face language model. Only the adapters cross the network."""

import argparse

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from convoyfl import Collaborator, FLSpec, LocalRuntime, aggregator, collaborator, fedavg
from convoyfl.testing import Federation

NOTES = {
    "harbour": ["The ferry leaves at high tide.", "The pilot boards at the outer buoy."],
    "orchard": ["The pears are picked in autumn.", "The hives stand by the north wall."],
}


def load_site(model_name, notes):
    torch.manual_seed(0)  # every site must start from the same adapters
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
    base = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    texts = [tokenizer(note, return_tensors="pt").input_ids for note in notes]
    return {"model": peft.get_peft_model(base, config), "texts": texts}


class Lora(FLSpec):
    def __init__(self, rounds=3, steps=4):
        super().__init__()
        self.rounds, self.steps = rounds, steps

    @aggregator
    def start(self):
        self.sites, self.adapters, self.losses = self.runtime.collaborators, None, []
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        if self.adapters:
            peft.set_peft_model_state_dict(self.model, self.adapters)
        optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 3e-3)
        for step in range(self.steps):
            loss = sum(self.model(ids, labels=ids).loss for ids in self.texts) / len(self.texts)
            if step == 0:
                self.loss = loss.item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        # Copies, since the tensors themselves are part of a private attribute.
        adapters = peft.get_peft_model_state_dict(self.model)
        self.adapters = {name: tensor.clone() for name, tensor in adapters.items()}
        self.count = len(self.texts)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        counts = [each.count for each in inputs]
        self.adapters = fedavg([each.adapters for each in inputs], counts)
        self.losses.append(fedavg([each.loss for each in inputs], counts))
        print(f"Loss at the start of round {len(self.losses)}: {self.losses[-1]:.4f}")
        if len(self.losses) < self.rounds:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        print(f"The adapters have {sum(each.numel() for each in self.adapters.values())} weights.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--local", action="store_true", help="simulate in this process")
    options = parser.parse_args()
    sites = [Collaborator(n, load_site, model_name=options.model, notes=NOTES[n]) for n in NOTES]
    flow = Lora()
    if options.local:
        flow.runtime = LocalRuntime(collaborators=sites)
        flow.run()
    else:
        with Federation(sites) as federation:
            flow.runtime = federation.runtime()
            flow.run()

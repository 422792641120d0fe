"""Values of torch and the libraries built on it. Each maker returns one, and a way to try it out.

Trying one out gives plain data, and changes the value as training would.
"""

import torch
from torch import nn
from torch.ao import quantization
from torch.optim import lr_scheduler, swa_utils

from convoyfl import FLSpec, aggregator, collaborator, fedavg

TOKENS = [[1, 2, 3]]


def rows(*shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).reshape(shape)


def output_for(*shape):
    return lambda model: model(rows(*shape)).tolist()


def schedulers():
    def chained(kind, *more):
        return lambda o: kind(o, [lr_scheduler.StepLR(o, 2), lr_scheduler.LinearLR(o)], *more)

    base = 0.5
    arguments = {
        "LambdaLR": [lambda epoch: base**epoch],
        "MultiplicativeLR": [lambda epoch, factor=0.9: factor],
        "StepLR": [2],
        "MultiStepLR": [[1, 3]],
        "ConstantLR": [],
        "LinearLR": [],
        "ExponentialLR": [0.9],
        "PolynomialLR": [],
        "CosineAnnealingLR": [9],
        "CosineAnnealingWarmRestarts": [2],
        "ReduceLROnPlateau": ["min", 0.5, 0],
        "CyclicLR": [0.01, 0.1, 2],
        "OneCycleLR": [0.1, 99],
    }
    makers = [
        *(lambda o, n=name: getattr(lr_scheduler, n)(o, *arguments[n]) for name in arguments),
        chained(lr_scheduler.SequentialLR, [2]),
        chained(lambda optimizer, parts: lr_scheduler.ChainedScheduler(parts)),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle),
        lambda o: swa_utils.SWALR(o, 0.01),
        lambda o: swa_utils.SWALR(o, 0.01, anneal_strategy="linear"),
    ]

    def rate(schedule):
        schedule.optimizer.step()
        schedule.step(*[1.0] * isinstance(schedule, lr_scheduler.ReduceLROnPlateau))
        return schedule.optimizer.param_groups[0]["lr"]

    made = [make(torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1, 0.9)) for make in makers]
    return made, lambda schedules: [[rate(each), rate(each)] for each in schedules]


def lbfgs():
    model = nn.Linear(2, 1)

    def step(both):
        model, optimizer = both

        def loss():
            optimizer.zero_grad()
            (error := model(rows(3, 2)).square().sum()).backward()
            return error

        return optimizer.step(loss).item()

    return (model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)), step


def compiled():
    model = torch.compile(nn.Linear(3, 2), backend="eager", dynamic=True, fullgraph=True)
    return model, lambda m: [m(rows(2, 3)).tolist(), m.dynamo_ctx.fullgraph, list(m.state_dict())]


def compiled_by_default():
    """It is never called, which would need a C++ compiler."""
    model = torch.compile(nn.Linear(3, 2), mode="max-autotune")
    return model, lambda m: [m.weight.tolist(), m.get_compiler_config()["max_autotune"]]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.few_bits = nn.Embedding(5, 4), nn.EmbeddingBag(5, 4)
        self.memory, self.half_memory = nn.LSTM(4, 4), nn.GRU(4, 4)
        self.cell, self.hidden, self.head = nn.GRUCell(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, tokens):
        x = self.words(tokens) + self.few_bits(tokens[0], torch.tensor([0]))
        return self.head(self.hidden(self.cell(self.half_memory(self.memory(x)[0])[0][0])))


def dynamically_quantised():
    settings = dict.fromkeys(["memory", "cell"], quantization.default_dynamic_qconfig) | {
        "words": quantization.float_qparams_weight_only_qconfig,
        "few_bits": quantization.float_qparams_weight_only_qconfig_4bit,
        "half_memory": quantization.float16_dynamic_qconfig,
        "hidden": quantization.per_channel_dynamic_qconfig,
        "head": quantization.float16_dynamic_qconfig,
    }
    model = quantization.quantize_dynamic(Reader(), settings)
    return model, lambda model: model(torch.tensor(TOKENS)).tolist()


def trained_for_quantisation():
    layers = nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model)
    model(rows(2, 1, 3, 3))
    return model, output_for(2, 1, 3, 3)


def statically_quantised():
    return quantization.convert(trained_for_quantisation()[0].eval()), output_for(2, 1, 3, 3)


def lightning_module():
    import lightning

    from flows.libraries.with_lightning import Classifier

    model = Classifier()
    model.blend = model.accuracy * 2 + 1
    x = rows(8, 4)
    batches = torch.utils.data.DataLoader([*zip(x, (x[:, 0] > 0).long(), strict=True)], 4)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary"], False)
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(model, batches)

    def evaluate(model):
        output = model.eval().layers(rows(4, 4)).detach()
        model.accuracy.update(output, torch.tensor([0, 1, 1, 0]))
        figures = model.accuracy.compute(), model.so_far.compute()["BinaryAUROC"]
        return [
            output.tolist(),
            model.hparams.rate,
            model.accuracy.update_count,
            *map(float, figures),
        ]

    return model, evaluate


def tuned(family, checkpointing=False, **lora):
    import peft
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=16, intermediate_size=8, **sizes)
    config.num_key_value_heads, config.pad_token_id = 2, 0
    model = transformers.AutoModelForCausalLM.from_config(config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **lora)

    def gradients(model):
        torch.manual_seed(0)
        tokens = torch.tensor(TOKENS)
        model.train()(input_ids=tokens, labels=tokens).loss.backward()
        found = [each.grad.tolist() for each in model.parameters() if each.requires_grad]
        model.zero_grad()
        return [found, model.is_gradient_checkpointing]

    return peft.get_peft_model(model, config), gradients


def checkpointed_dora():
    return tuned("llama", checkpointing=True, use_dora=True)


def lora_with_a_trained_head():
    return tuned("gpt2", checkpointing=True, modules_to_save=["ln_f"])


MODELS = [
    *(compiled, compiled_by_default, lightning_module),
    *(dynamically_quantised, trained_for_quantisation, statically_quantised),
    *(checkpointed_dora, lora_with_a_trained_head),
]
MAKERS = [schedulers, lbfgs, *MODELS]


def make(maker):
    torch.manual_seed(0)
    return maker()


def try_all(values):
    return {name: try_out(value) for name, (value, try_out) in values.items()}


class RoundTrips(FLSpec):
    """The site makes the values. They are tried wherever they arrive, and averaged at the join.

    The site also keeps a set of its own, which only a restart disturbs.
    """

    def __init__(self, makers, rounds=2):
        super().__init__()
        self.makers, self.rounds, self.values, self.seen = makers, rounds, None, []

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.work, foreach="sites")

    @collaborator
    def work(self):
        if self.values is None:
            self.values = {maker.__name__: make(maker) for maker in self.makers}
            self._kept = {maker.__name__: make(maker) for maker in self.makers}
        self.seen += [try_all(self.values), try_all(self._kept)]
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.values, self.seen = inputs[0].values, inputs[0].seen
        for name in self.values.keys() & {each.__name__ for each in MODELS}:
            model, try_out = self.values[name]
            self.values[name] = fedavg([model, model]), try_out
        self.rounds -= 1
        if self.rounds:
            self.next(self.work, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass

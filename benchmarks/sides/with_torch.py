"""PyTorch: fused Adam, channels-last images, its attention kernel, and SparseAdam for a table."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from benchmarks import layers, llama, published
from benchmarks.workloads import LEARNING_RATE, MIXED_LEARNING_RATE, WEIGHT_DECAY

VERSION = f"torch {torch.__version__}"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# XLA does both by default: it flushes denormals on a CPU, and multiplies in TF32 on a GPU.
torch.set_flush_denormal(True)
torch.backends.cuda.matmul.allow_tf32 = True
torch.backends.cudnn.benchmark = True  # As XLA does, it times the ways to convolve.


def device():
    return torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"


def device_peak_bytes():
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def loaded(module, **values):
    module.load_state_dict({k: torch.from_numpy(v) for k, v in values.items() if v is not None})
    return module


class Apply(nn.Module):
    """`function(x, *modules)` as a module."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


class Block(nn.Module):
    def __init__(self, block, width, tanh_gelu=False, eps=1e-5, dropout=0.0):
        super().__init__()
        self.heads, self.out, self.dropout = block.heads, build(block.out), nn.Dropout(dropout)
        self.first, self.second = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.inputs = nn.ModuleList(map(build, (block.query, block.key, block.value)))
        gelu = nn.GELU("tanh" if tanh_gelu else "none")
        self.mlp = nn.Sequential(build(block.up), gelu, build(block.down))

    def attend(self, x, **options):
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.inputs)
        h = functional.scaled_dot_product_attention(q, k, v, **options)
        return self.out(h.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attend(self.first(x), is_causal=True)
        return x + self.mlp(self.second(x))

    def encode(self, x, mask):
        rate = self.dropout.p if self.training else 0.0
        x = self.first(x + self.dropout(self.attend(x, attn_mask=mask, dropout_p=rate)))
        return self.second(x + self.dropout(self.mlp(x)))


class Encoder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        width, options = layer.tokens.shape[1], {"eps": 1e-12, "dropout": layer.dropout}
        self.tokens = loaded(nn.Embedding(*layer.tokens.shape), weight=layer.tokens)
        self.positions = nn.Parameter(torch.tensor(layer.positions))
        self.token_types = nn.Parameter(torch.tensor(layer.token_types))
        self.norm = nn.Sequential(nn.LayerNorm(width, 1e-12), nn.Dropout(layer.dropout))
        self.blocks = nn.ModuleList(Block(block, width, **options) for block in layer.blocks)
        pooler = build(layer.pooler), nn.Tanh(), nn.Dropout(layer.dropout)
        self.head = nn.Sequential(*pooler, build(layer.head))

    def forward(self, ids):
        x = self.norm(self.tokens(ids) + self.token_types + self.positions[: ids.shape[1]])
        for block in self.blocks:
            x = block.encode(x, (ids != 0)[:, None, None])
        return self.head(x[:, 0])


class Transformer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        width = layer.tokens.shape[1]
        self.tokens = loaded(nn.Embedding(*layer.tokens.shape), weight=layer.tokens)
        self.positions = nn.Parameter(torch.tensor(layer.positions))
        blocks = (Block(block, width, layer.tanh_gelu) for block in layer.blocks)
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, ids):
        return functional.linear(self.blocks(self.tokens(ids) + self.positions), self.tokens.weight)


def build(layer):
    match layer:
        case list():
            return nn.Sequential(*map(build, layer))
        case layers.Linear(weight, bias):
            return loaded(nn.Linear(*weight.shape), weight=weight.T, bias=bias)
        case layers.Conv(weight, bias, stride, groups):
            conv = nn.Conv2d(*layer.sizes, stride, layer.padding, 1, groups, bias is not None)
            return loaded(conv, weight=weight.transpose(3, 2, 0, 1), bias=bias)
        case layers.Relu():
            return nn.ReLU(inplace=True)
        case layers.Gelu():
            return nn.GELU()
        case layers.Upsample():
            return nn.Upsample(scale_factor=2, mode="bilinear")
        case layers.MoveChannels(last):
            return Apply(lambda x: x.movedim(1, -1) if last else x.movedim(-1, 1))
        case layers.GroupNorm(groups, features):
            return nn.GroupNorm(groups, features)
        case layers.LayerNorm(features):
            return nn.LayerNorm(features)
        case layers.Skip(body):
            return Apply(lambda x, f: torch.cat([x, f(x)], 1), build(body))
        case layers.MaxPool(window, stride, padding):
            return nn.MaxPool2d(window, stride, padding)
        case layers.Pixels():
            return Apply(lambda x: x / 127.5 - 1)
        case layers.Flatten():
            return Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))
        case layers.GlobalMean():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case layers.BatchNorm(features):
            return nn.BatchNorm2d(features)
        case layers.Residual(body, shortcut):
            return Apply(lambda x, f, g: f(x) + g(x), build(body), build(shortcut))
        case layers.Recurrent(cell, weight_ih, weight_hh, bias):
            rnn = (nn.LSTM if cell == "lstm" else nn.GRU)(*layer.sizes, batch_first=True)
            weights = {"weight_ih_l0": weight_ih.T, "weight_hh_l0": weight_hh.T}
            loaded(rnn, **weights, bias_ih_l0=bias, bias_hh_l0=0 * bias)
            return Apply(lambda x, rnn: rnn(x)[0], rnn)
        case layers.Table(weight):
            return loaded(nn.Embedding(*weight.shape, sparse=True), weight=weight)
        case layers.Transformer():
            return Transformer(layer)
        case layers.Encoder():
            return Encoder(layer)


def adamw(model):
    trained = [x for x in model.parameters() if x.requires_grad]
    return torch.optim.AdamW(trained, MIXED_LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)


class Training:
    def __init__(self, workload):
        model = build(workload.layers).to(DEVICE, memory_format=torch.channels_last)
        x, y = torch.from_numpy(workload.x).to(DEVICE), torch.from_numpy(workload.y).to(DEVICE)
        x = x.permute(0, 1, 4, 2, 3) if x.ndim == 5 else x
        self.batches = itertools.cycle(list(zip(x, y.long(), strict=True)))
        self.model, self.first = model, (x[0], y[0].long())
        self.data_bytes = x.nbytes + y.long().nbytes
        if isinstance(workload.layers[0], layers.Table):
            self.optimizer = torch.optim.SparseAdam(model.parameters(), LEARNING_RATE)
        elif workload.mixed:
            self.optimizer = adamw(model)
        else:
            self.optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

        def loss(x, y):
            return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

        self.loss = torch.autocast(DEVICE, torch.bfloat16)(loss) if workload.mixed else loss

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def loss_in_inference(self):
        self.model.eval()
        loss = self.loss(*self.first).item()
        self.model.train()
        return loss

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def run(self, steps):
        first = self.step(*next(self.batches))
        for batch in itertools.islice(self.batches, steps - 1):
            self.step(*batch)
        return first.item()  # On a GPU, the copy waits for all the work before it.


class Inference:
    def __init__(self, task):
        import transformers

        if isinstance(task, published.Generation):
            model = transformers.AutoModelForCausalLM.from_pretrained(task.source, dtype=task.dtype)
            model = model.to(DEVICE)
            options = {"max_new_tokens": task.new_tokens, "do_sample": False, "eos_token_id": None}
            prompt = torch.from_numpy(task.prompt).long().to(DEVICE)
            self.step = lambda: task.compared(
                model.generate(prompt, attention_mask=prompt >= 0, **options)
            )
        else:
            model = transformers.AutoModel.from_pretrained(task.source).to(DEVICE)
            ids, mask = (torch.from_numpy(x).long().to(DEVICE) for x in (task.ids, task.mask))

            def embed():
                states = model(ids, mask).last_hidden_state[..., :8] * mask[..., None]
                return states.sum(1) / mask.sum(1, keepdim=True)

            self.step = embed

    @torch.inference_mode()
    def run(self, steps):
        return [self.step().cpu() for _ in range(steps)][0].tolist()


class Tuning(Training):
    def __init__(self, task):
        import peft
        import transformers

        base = transformers.AutoModelForCausalLM.from_pretrained(task.source, dtype=task.dtype)
        config = peft.LoraConfig(
            r=task.rank, lora_alpha=task.rank, target_modules=["q_proj", "v_proj"]
        )
        model = peft.get_peft_model(base.to(DEVICE), config).train()
        self.optimizer = adamw(model)
        ids = torch.from_numpy(task.ids).long().to(DEVICE)
        self.batches = itertools.repeat((ids, ids))
        self.loss = lambda x, y: model(x, labels=y, use_cache=False).loss


#: lampjax's name for each projection of a Llama's block.
PROJECTIONS = {
    "q_proj": "attn.query",
    "k_proj": "attn.key",
    "v_proj": "attn.value",
    "o_proj": "attn.out",
    "gate_proj": "mlp.gate",
    "up_proj": "mlp.up",
    "down_proj": "mlp.down",
}


@torch.no_grad()
def build_llama(sizes):
    """The Llama of transformers, in bfloat16, with the weights that the other sides have."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.dim,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        intermediate_size=sizes.hidden,
        tie_word_embeddings=sizes.tied,
        max_position_embeddings=llama.MAX_LENGTH,
        rope_parameters={"rope_type": "default", "rope_theta": llama.ROTARY_BASE},
        rms_norm_eps=llama.EPS,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = llama.Weights(sizes)

    def fill(target, name):
        bits = torch.from_numpy(weights.matrix(name, target.shape))
        target.copy_(bits.view(torch.bfloat16).to(DEVICE))

    fill(model.get_input_embeddings().weight, "tokens.weight")
    if not sizes.tied:
        fill(model.lm_head.weight.T, "head.weight")
    for i, block in enumerate(model.model.layers):
        for path, module in block.named_modules():
            if name := PROJECTIONS.get(path.rpartition(".")[2]):
                fill(module.weight.T, f"blocks.{i}.{name}.weight")
    return model


class Adapting(Training):
    def __init__(self, task):
        import peft

        config = peft.LoraConfig(r=task.rank, lora_alpha=task.alpha, target_modules=[*PROJECTIONS])
        model = peft.get_peft_model(build_llama(task.sizes), config).train()
        self.optimizer = adamw(model)
        ids = torch.from_numpy(task.ids).long().to(DEVICE)
        self.batches = itertools.cycle([(x, x) for x in ids])

        @torch.autocast(DEVICE, torch.bfloat16)
        def loss(x, y):
            return model(x, labels=y, use_cache=False).loss

        self.loss = loss


class Decoding:
    def __init__(self, task):
        self.model, self.new_tokens = build_llama(task.sizes).eval(), task.new_tokens
        self.prompt = torch.from_numpy(task.prompt).long().to(DEVICE)

    def generate(self, **options):
        options |= {"max_new_tokens": self.new_tokens, "do_sample": False}
        return self.model.generate(self.prompt, attention_mask=self.prompt >= 0, **options)

    def run(self, steps):
        for _ in range(steps):
            tokens = self.generate().cpu()
        return int(tokens[0, -self.new_tokens])

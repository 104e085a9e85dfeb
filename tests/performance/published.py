"""Two small published models, by which the Triton path is judged on real input: an encoder and a language model."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.export import Dim


@dataclass(frozen=True)
class Published:
    checkpoint: str
    architecture: str
    config: dict[str, Any]  # where the published one differs from the architecture's defaults
    result: str
    keywords: dict[str, Any]

    def pretrained(self, **how):
        return getattr(transformers, self.architecture).from_pretrained(self.checkpoint, **how).float().eval()

    def seeded(self):
        torch.manual_seed(0)
        architecture = getattr(transformers, self.architecture)
        return architecture(architecture.config_class(**self.config)).eval()

    def tokens(self, model, batch, length):
        """Random ones, with padding at the end of each row but the first."""
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None] * length // (batch + 1)).long()
        ids = torch.randint(1, model.config.vocab_size, (batch, length)) * mask
        return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}

    def call(self, model, tokens):
        """`model` may be compiled or exported."""
        return model(**tokens, **self.keywords)[self.result]

    def exported(self, model, most_batch, most_length, target, path, **options):
        """Saved at `path`, and loaded again."""
        import fuser  # here, once a script has put the checkout on the path

        dims = {0: Dim("batch", min=1, max=most_batch), 1: Dim("length", min=1, max=most_length)}
        tokens = self.tokens(model, 2, 8)
        shapes = dict.fromkeys(tokens, dims) | dict.fromkeys(self.keywords)
        fuser.export(model, (), tokens | self.keywords, shapes, [target], **options).save(path)
        return fuser.load(path, target)


PUBLISHED = {
    "minilm": Published(
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
        "last_hidden_state",
        {},
    ),
    "distilgpt2": Published("distilbert/distilgpt2", "GPT2LMHeadModel", {"n_layer": 6}, "logits", {"use_cache": False}),
}


def error_against(exact, result):
    """Rounding errors grow through the layers, in eager too. So a result is judged by this, beside eager's own."""
    return (result - exact).square().mean().sqrt().item()

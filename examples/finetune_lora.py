"""Fine-tune SmolLM2-135M under Hugging Face's Trainer, with LoRA, bfloat16, checkpointing and padded batches.

pip install transformers peft accelerate
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import safetensors
import torch
import transformers

import fuser

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--eager", action="store_true", help="do not compile, to compare the losses")
options = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, use_cache=False)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))
base.gradient_checkpointing_enable({"use_reentrant": False})
base.disable_input_require_grads()  # Only reentrant checkpoints need this hook, and Dynamo cannot trace it.
usual_keys = set(peft.get_peft_model_state_dict(model))

if not options.eager:
    # Hugging Face's attention sets and resets a global. Inside a checkpoint, that would stop Dynamo at every layer.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    model.compile(backend="fuser")  # In place, so the names of the weights stay as they are.

# Python's own documentation serves as the training text, so that there is no data set to download.
paragraphs = [text for text in "\n\n".join(topics.values()).split("\n\n") if 80 < len(text) < 400]
with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        disable_tqdm=True,
    )
    pad = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(model, settings, pad, [tokenizer(text) for text in paragraphs]).train()
    with safetensors.safe_open(Path(folder, f"checkpoint-{options.steps}", "adapter_model.safetensors"), "pt") as saved:
        print("the checkpoint has the usual keys:", set(saved.keys()) == usual_keys)

print("compilations:", fuser.stats().graphs // 2)  # A compilation makes a forward and a backward graph.

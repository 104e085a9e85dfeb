"""`generate`, on a tiny model that `fuserc compile --from-hub` exports from a folder. The oracle is `transformers`."""

import copy
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import fuser
from fuser.runtime.archive import container
from fuser.runtime.archive.manifest import CHAT_TEMPLATE
from fuser.runtime.toolchain.c import processors
from fuser.tools.cli.main import execute

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS, LENGTH = 259, 256
TEMPLATE = """\
{% for message in messages %}
{{ bos_token }}{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"""
CHAT = [{"role": "user", "content": "{{ 7 * 7 }} \N{SNOWMAN}?"}]
TOKENS = torch.randint(3, WORDS, (3, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) >= torch.tensor([[0], [3], [8]])).long()


@pytest.fixture(scope="module")
def tokenizer():
    """It has a token for each byte."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", *sorted(bytewise.alphabet())])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    backend.pre_tokenizer, backend.decoder = bytewise, tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, initializer_range=0.2, **sizes)
    config.pad_token_id = 0
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def path(model, tokenizer, tmp_path_factory):
    """It is built for this processor alone."""
    folder, flags = tmp_path_factory.mktemp("tiny"), processors.instruction_sets()[processors.supported()[-1]]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with mock.patch.object(processors, "instruction_sets", lambda *machine: {"baseline": flags}):
        line = f"compile --from-hub {folder} --max-length {LENGTH} --max-batch 3 --target cpu -o {folder}/tiny.fuser"
        assert execute(line.split()) == 0
    return folder / "tiny.fuser"


@pytest.fixture
def program(path):
    return fuser.load(path)


@pytest.fixture
def reads(program, monkeypatch):
    """The length of each run of tokens that `program` puts in its cache."""
    lengths, run = [], program._run_entry

    def noting(name, *operands):
        lengths.extend([operands[0].shape[1]] if name != "seek" else [])
        return run(name, *operands)

    monkeypatch.setattr(program, "_run_entry", noting)
    return lengths


def check(program, model, tokens, mask=None, **settings):
    settings = {"max_new_tokens": 12, **settings}
    expected = model.generate(tokens, attention_mask=mask, **settings)
    torch.testing.assert_close(program.generate(input_ids=tokens, attention_mask=mask, **settings), expected)
    return expected


# Greedy tokens


def test_padded_batches_single_tokens_and_a_full_cache(program, model):
    check(program, model, TOKENS, MASK)
    check(program, model, TOKENS * MASK)  # The padding token tells the mask.
    check(program, model, TOKENS[:2, :1])
    long = TOKENS.repeat(1, 28)[:1]
    assert torch.equal(program.generate(long), model.generate(long, max_length=LENGTH))
    assert program.generate(TOKENS, MASK, max_length=11).shape == (3, 11)
    with pytest.warns(UserWarning, match="pad on the left"):
        check(program, model, TOKENS, MASK.flip(1))


def test_a_sequence_that_stops_is_padded_until_all_have(program, model):
    free = model.generate(TOKENS, attention_mask=MASK, max_new_tokens=12)[:, 9:]
    stops = [int(free[0, 1]), int(free[1, 3]), int(free[2, 6])]
    made = check(program, model, TOKENS, MASK, eos_token_id=stops)
    assert made.shape[1] < 21 and made[0, -1] == 0


def test_each_rule_changes_the_tokens_as_it_does_in_transformers(program, model):
    free = check(program, model, TOKENS, MASK, max_new_tokens=40)
    first, second, third = free[0, 9:12].tolist()
    for rule in [
        {"suppress_tokens": [second]},
        {"begin_suppress_tokens": [first, second]},
        {"bad_words_ids": [[second, third], [int(free[1, 9])]]},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"forced_eos_token_id": 5},
        {"eos_token_id": second, "min_new_tokens": 2},
        {"eos_token_id": second, "min_length": 11},
    ]:
        assert not torch.equal(check(program, model, TOKENS, MASK, max_new_tokens=40, **rule), free), rule
    check(program, model, TOKENS[:, :1], forced_bos_token_id=5)
    check(program, model, torch.cat([free[:1, :12], free[:1, :10]], 1), no_repeat_ngram_size=2)


def test_a_stream_and_a_streamer_get_the_same_tokens(program):
    streamer = mock.Mock()
    whole = program.generate(TOKENS.numpy(), MASK.tolist(), max_new_tokens=6, streamer=streamer)
    assert type(whole) is np.ndarray
    assert np.array_equal(np.column_stack([call.args[0] for call in streamer.put.call_args_list]), whole)
    streamer.end.assert_called_once()
    assert torch.stack(list(program.stream(TOKENS, MASK, max_new_tokens=6)), 1).tolist() == whole[:, 9:].tolist()


# The cache


def test_only_what_differs_from_the_last_call_is_read(program, model, reads):
    def first_read(tokens, mask=None, of=program):
        reads.clear()
        check(of, model, tokens, mask)
        return reads[0]

    made = check(program, model, TOKENS, MASK)
    longer, mask = torch.cat([made, TOKENS], 1), torch.nn.functional.pad(MASK, (0, 21), value=1)
    assert first_read(longer, mask) == 10  # The last token that was made has not been read.
    assert first_read(longer, mask) == 1
    assert first_read(longer[:1, :7]) == 1
    assert first_read(longer[:2], mask[:2]) == 30  # The second sequence's cache is out of date.
    assert first_read(longer[:2].index_fill(1, torch.tensor(20), 5), mask[:2]) == 10
    assert first_read(longer[:2], torch.ones_like(mask[:2])) == 30
    program.seek(np.ones((1, LENGTH), bool), np.zeros((1, LENGTH), np.int64), np.array(0))
    program.read(TOKENS[1:2])
    assert first_read(longer[:1]) == 30


def test_copies_and_threads(program, model):
    made = check(program, model, TOKENS[:1])
    fork, same = copy.deepcopy(program), copy.copy(program)
    check(same, model, TOKENS[1:2])
    check(fork, model, made)
    check(program, model, made)
    prompts = [TOKENS[row : row + 1] for row in (0, 1, 2) * 4]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda tokens: program.generate(tokens, max_new_tokens=30).tolist(), prompts))
    assert results == [model.generate(tokens, max_new_tokens=30).tolist() for tokens in prompts[:3]] * 4


def test_a_stream_can_be_dropped_but_not_resumed_after_another_call(program, model):
    stream = program.stream(TOKENS, MASK)
    next(stream), next(stream)
    check(program, model, TOKENS[1:])
    with pytest.raises(fuser.UsageError, match="another call has taken this stream's cache"):
        next(stream)


def test_nan_does_not_outlast_the_call_that_made_it(path, model):
    table = model.model.embed_tokens.weight.detach().index_fill(0, torch.tensor(1), torch.nan)
    program = fuser.load(path, weights={"model.embed_tokens.weight": table})
    with pytest.raises(RuntimeError, match="the greatest logit is nan"):
        program.generate([[5] * 6 + [1]], temperature=1.0)
    check(program, model, TOKENS[:1, :3])


def test_the_file_does_not_hold_the_empty_cache(path):
    archive = container.read(path)
    blank = [each for each in archive.manifest.weights if each.is_blank]
    assert len(blank) == 2 and not any(each.key in archive.tensors for each in blank)


# Sampling


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.6}, {"temperature": 1.5, "top_k": 30, "top_p": 0.8}]
)
def test_sampled_tokens_follow_transformers_distribution(program, model, settings):
    prompts, extra = TOKENS[:1].repeat(3, 1), {"output_scores": True, "return_dict_in_generate": True}
    scores = model.generate(prompts, max_new_tokens=1, do_sample=True, **{"top_k": 0, **settings}, **extra).scores
    drawn = [program.generate(prompts, max_new_tokens=1, seed=seed, **settings)[:, -1] for seed in range(800)]
    counts, expected = torch.cat(drawn).bincount(minlength=WORDS), scores[0][0].softmax(-1) * 2400
    assert not counts[expected == 0].any() and counts[expected > 10].all()
    # Pearson's statistic, with the rare tokens in one bin, must be within four deviations of its mean.
    common = expected > 5
    counts, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
    assert ((counts - expected).square() / expected).nansum() < common.sum() + 4 * (2 * common.sum()).sqrt()


def test_seeds_repeat_and_extreme_settings_are_greedy(program):
    def made(**settings):
        return program.generate(TOKENS, MASK, max_new_tokens=8, **settings).tolist()

    assert made(do_sample=True, seed=1) == made(do_sample=True, seed=1) != made(do_sample=True, seed=2)
    assert (torch.manual_seed(3) and made(top_k=50)) == (torch.manual_seed(3) and made(top_k=50)) != made(top_k=50)
    extremes = [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 0}, {"temperature": 1e-300}]
    assert [made(**each) for each in [*extremes, {"do_sample": False, "top_k": 9}]] == [made()] * 5


# Text


def reply(model, tokenizer, prompt):
    tokens = model.generate(**prompt, max_new_tokens=20)[:, prompt["input_ids"].shape[1] :]
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def test_strings_and_conversations(program, model, tokenizer):
    texts = ["caf\N{LATIN SMALL LETTER E WITH ACUTE} au lait", "tea"]
    expected = reply(model, tokenizer, tokenizer(texts, padding=True, padding_side="left", return_tensors="pt"))
    assert program.generate(texts, max_new_tokens=20) == expected
    assert list(map("".join, zip(*program.stream(texts, max_new_tokens=20)))) == expected
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    assert [program.generate(CHAT, max_new_tokens=20)] == reply(model, tokenizer, prompt)


def test_a_special_token_in_a_message_is_text(program):
    (tokens,), _ = program._text().encode([[{"role": "user", "content": "a</s><s>b"}]])
    assert [each for each in tokens if each < 3] == [1, 2, 1]
    assert program.tokenizer.decode(tokens) == "user: a</s><s>b\nassistant:"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_is_sandboxed(path, tmp_path, template, message):
    archive = container.read(path)
    members = {**archive.members, CHAT_TEMPLATE: template.encode()}
    container.write(dataclasses.replace(archive, members=members), tmp_path / "other.fuser")
    with pytest.raises(fuser.UsageError, match=f"the chat template failed: .*{message}"):
        fuser.load(tmp_path / "other.fuser").generate(CHAT)


def test_tokens_need_only_numpy_and_text_two_more_packages(path, program, numpy_alone):
    call = "generate([[5, 6, 7]], max_new_tokens=9, top_p=0.9, seed=1).tolist()"
    script = f"import fuser; print(fuser.load({str(path)!r}).{call})"
    assert numpy_alone("-c", script) == (0, f"{eval(f'program.{call}')}\n")
    command = "-m", "fuser", "generate", path, CHAT[0]["content"], "-n", 20
    status, shown = numpy_alone(*command)
    assert status == 3 and "text needs tokenizers" in shown
    status, shown = numpy_alone(*command, also=["tokenizers", "jinja2", "markupsafe"])
    assert (status, shown.splitlines()) == (0, f"{program.generate(CHAT, max_new_tokens=20)}\n".splitlines())


# Bad input


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": np.full((1, 257), 5)}, "257 tokens; expected from 1 to max_length=256"),
        ({"input_ids": np.full((1, 256), 5)}, "no room within max_length=256"),
        ({"max_new_tokens": 248}, "9 tokens and max_new_tokens=248 come to more than max_length=256"),
        ({"input_ids": np.full((4, 2), 5)}, "4 sequences; expected from 1 to max_batch=3"),
        ({"input_ids": [[5, WORDS]]}, r"input_ids\[0, 1\] is 259; expected a token from 0 to 258"),
        ({"input_ids": [[-1]]}, r"input_ids\[0, 0\] is -1"),
        ({"input_ids": [[]]}, "has 0 tokens"),
        ({"input_ids": [[5], [5, 6]]}, "differ in length"),
        ({"input_ids": TOKENS.float()}, "expected integers of shape"),
        ({"input_ids": None}, "needs 'input_ids'"),
        ({"input_ids": ""}, "a prompt is empty"),
        ({"input_ids": "\udc80"}, "not valid Unicode"),
        ({"input_ids": [{"content": "Hi"}]}, "a list of messages"),
        ({"attention_mask": MASK[:2]}, r"'attention_mask' has shape \[2, 9\]"),
        ({"attention_mask": MASK * 2}, "only 0 and 1"),
        ({"attention_mask": MASK * 0}, "sequence 0 is all padding"),
        ({"max_length": 257}, "exported with max_length=256"),
        ({"max_new_tokens": 0}, "'max_new_tokens' is 0"),
        ({"temperature": -1}, "'temperature' is -1"),
        ({"temperature": float("nan")}, "'temperature' is nan"),
        ({"top_k": 2.5}, "'top_k' is 2.5"),
        ({"top_p": 0}, "'top_p' is 0"),
        ({"top_p": 1.5, "do_sample": False}, "'top_p' is 1.5"),
        ({"seed": "1"}, "'seed' is '1'"),
        ({"eos_token_id": [2, 999]}, "'eos_token_id' is 999"),
        ({"num_beams": 4}, "no beam search"),
        ({"temprature": 1}, "no argument 'temprature'; did you mean 'temperature'"),
    ],
)
def test_a_mistake_is_named_before_the_cache_changes(program, reads, arguments, message):
    program.generate(TOKENS, max_new_tokens=1)
    for method in (program.generate, program.stream):
        with pytest.raises(fuser.UsageError, match=message):
            method(**{"input_ids": TOKENS, **arguments})
    program.generate(TOKENS, max_new_tokens=1)
    assert reads == [9, 1]


def test_a_model_that_cannot_be_exported_gets_one_line_and_is_left_as_it_was(model):
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=8))
    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1))
    biased = copy.deepcopy(model)
    biased.generation_config.sequence_bias = [[[5], 1.0]]
    for arguments, message in [
        ((torch.nn.Linear(2, 2),), "cannot export a Linear as a generator"),
        ((model, 16, 0), "'max_batch' is 0"),
        ((gpt2, 9), "'max_length' is 9, which is more positions than the model has"),
        ((mamba,), "cannot export MambaForCausalLM as a generator: its"),
        ((biased, 16), "sets 'sequence_bias'"),
    ]:
        with pytest.raises(fuser.FuserError, match=message) as caught:
            fuser.export_generator(*arguments)
        assert "\n" not in str(caught.value)
    assert gpt2.training and gpt2(torch.ones(1, 3).long()).logits.shape[1] == 3


def test_the_command_refuses_in_one_line_and_runs_no_code_from_a_folder(path, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "custom"):
        (tmp_path / name).mkdir()
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    (tmp_path / "custom/config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    (tmp_path / "custom/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for line, status, message in [
        ("compile --from-hub custom", 3, "it comes with code of its own"),
        ("compile --from-hub empty", 2, "empty: it cannot be loaded"),
        ("compile --from-hub ./absent", 2, "which is no folder"),
        ("compile --from-hub not/a/name", 2, "not/a/name: it cannot be fetched"),
        (f"generate {path} Hi --top-p 2", 2, "'top_p' is 2.0"),
        (f"generate {path} Hi -n 999", 2, "max_length=256"),
    ]:
        assert execute(line.split()) == status
        shown = capsys.readouterr()
        assert (shown.out, shown.err.count("\n")) == ("", 1) and message in shown.err
    assert not (tmp_path / "ran").exists()

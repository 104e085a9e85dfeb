"""Write the manual's table of operators from a complete sweep's records."""

import re
from collections import Counter

import torch

FAULTS = ("wrong", "raised", "crashed")
SHORT = {"float32": "f32", "bfloat16": "bf16", "int64": "i64", "bool": "bool"}

PAGE = """\
# Conformance

This is reference data, written by `make conformance`. [Testing](testing.md#conformance) gives the method, and
[Ops](../ops.md) is the summary for users.

With torch {version}, **{fused} of {operators} operators** match eager with no unfused op, forward or backward.

| Samples | On the CPU | Under ptxsim |
|---|---|---|
{totals}

## Operators

An operator with nothing under *Unfused* runs wholly in kernels, or is a view. *Types* are those of the samples that
matched eager. The samples are small, so they run with `products="generated"`.

| Operator | Types | Gradient | Unfused |
|---|---|---|---|
{operators_table}

## Samples that PyTorch's tracer cannot handle

These fail in the same way with `backend="aot_eager"`, which runs none of fuser. Without `fullgraph=True`, most that
raise are a graph break. The last column is about the first of an operator's samples.

| Operator | Samples | What happens |
|---|---|---|
{tracer_table}
"""


def having(record, *outcomes):
    return [each for each in record["samples"] if each["outcome"] in outcomes]


def is_fused(record):
    """Samples that the tracer cannot handle count neither way."""
    return bool(having(record, "ok")) and not record["unfused"] and not having(record, *FAULTS)


def _row(*cells):
    return "| " + " | ".join(str(each).replace("|", "\\|") for each in cells) + " |"


def _operator(record):
    passed = having(record, "ok")
    types = " ".join(short for name, short in SHORT.items() if any(each["dtype"] == name for each in passed))
    unfused = dict.fromkeys(name.removeprefix("aten.").partition(".")[0] for name in record["unfused"])
    name = f"`{record['op']}`" + " **fails**" * bool(having(record, *FAULTS))
    return _row(name, types, "yes" * any(each["gradient"] for each in passed), ", ".join(map("`{}`".format, unfused)))


def _gist(sample):
    """Without the tracer's advice, addresses and paths."""
    first = re.split(r" Explanation:| Hint:|\. |[('/`]|0x", sample["why"].replace("backend='aot_eager' raised: ", ""))[
        0
    ]
    return first[:110].strip(" :")


def _untraceable(record):
    samples = having(record, "tracer")
    return _row(f"`{record['op']}`", f"{len(samples)} of {len(record['samples'])}", f"`{_gist(samples[0])}`")


def page(records):
    records = sorted(records, key=lambda record: record["op"].lower())
    counts = Counter((each["outcome"], each["mode"].split()[0]) for record in records for each in record["samples"])
    kinds = {"Match eager": ["ok"], "Wrong result": ["wrong"], "Error or crash": ["raised", "crashed"]}
    totals = [
        _row(label, *(f"{sum(counts[outcome, place] for outcome in outcomes):,}" for place in ("cpu", "ptxsim")))
        for label, outcomes in (kinds | {"The tracer cannot handle": ["tracer"]}).items()
    ]
    return PAGE.format(
        version=torch.__version__.partition("+")[0],
        fused=sum(map(is_fused, records)),
        operators=len(records),
        totals="\n".join(totals),
        operators_table="\n".join(_operator(record) for record in records if having(record, "ok", *FAULTS)),
        tracer_table="\n".join(_untraceable(record) for record in records if having(record, "tracer")),
    )

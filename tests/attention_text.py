"""Attention as graph text, for the tests of its kernel and its schedules."""

CAUSAL = "hidden = lt(behind, 0)"
WINDOW = "early = lt(behind, 0)", "late = ge(behind, 128)", "hidden = logical_or(early, late)"


def attention(queries, keys, *masking, width=64, heads=64, dtype="bf16", more="", fill="-inf", biasing=()):
    """The signature and statements. `masking` defines `hidden`, and `biasing` defines `bias`.

    Both may use `key`, the keys' positions, and `behind`, how far each key lies before each query.
    """
    shapes = (f"{name}: {dtype}[{heads}, {n}, {width}]" for name, n in (("q", queries), ("k", keys), ("v", keys)))
    return (
        ", ".join([*shapes, *filter(None, [more])]),
        f"rows = arange({queries})",
        "query = unsqueeze(rows, 1)",
        f"key = arange({keys})",
        "behind = sub(query, key)",
        *masking,
        *biasing,
        "columns = transpose(k, 1, 2)",
        "products = matmul(q, columns)",
        "scaled = mul(products, 0.125)",
        "biased = add(scaled, bias)" if biasing else "biased = clone(scaled)",
        f"scores = masked_fill(biased, hidden, {fill})" if masking else "scores = clone(biased)",
        "weights = softmax(scores, -1)",
        "result = matmul(weights, v)",
        "return result",
    )
